# The body of each program that search_path.py puts on a job's PATH. `kind` and `name` are set.

[ "$kind" = silent ] && exit 0

# A line such as `PYTHONPATH=. python train.py` has dropped our folder.
case ":${PYTHONPATH-}:" in
*":$SHAPESPEC_STARTUP:"*) ;;
*) export PYTHONPATH="$SHAPESPEC_STARTUP${PYTHONPATH:+:$PYTHONPATH}" ;;
esac

case "$name $* " in pip*" install "* | pip*" uninstall "*) kind=stand-in ;; esac

if [ "$kind" = python ]; then
    set -f
    IFS=:
    for folder in $PATH; do
        if [ "$folder" != "$SHAPESPEC_PROGRAMS" ] && [ -f "$folder/$name" ] && [ -x "$folder/$name" ]; then
            exec "$folder/$name" "$@"
        fi
    done
    case $name in
    python*) exec "$SHAPESPEC_PYTHON" "$@" ;;
    pip*) exec "$SHAPESPEC_PYTHON" -m pip "$@" ;;
    esac
fi
exec "$SHAPESPEC_PYTHON" "$SHAPESPEC_STARTUP/child.py" "$name" "$@"
