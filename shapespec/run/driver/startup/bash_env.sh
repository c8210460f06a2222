# Each bash that a job starts reads this first. Before every command, it puts our folders back on
# the paths, notes the line for the report, and passes over an environment that is not here.

[ -z "${SHAPESPEC_BASH_ENV-}" ] || [ ! -f "$SHAPESPEC_BASH_ENV" ] || . "$SHAPESPEC_BASH_ENV"

_shapespec_before_command() {
    [[ ${PATH-} == "$SHAPESPEC_PROGRAMS":* ]] || PATH=$SHAPESPEC_PROGRAMS:${PATH-}
    [[ :${PYTHONPATH-}: == *:"$SHAPESPEC_STARTUP":* ]] ||
        export PYTHONPATH=$SHAPESPEC_STARTUP${PYTHONPATH:+:$PYTHONPATH}
    local script=${BASH_SOURCE[1]-} command=$BASH_COMMAND
    if [[ -n $script && $script != "$SHAPESPEC_STARTUP"/* ]]; then
        [[ $script == /* ]] || script=$_shapespec_folder/$script
        echo "${BASH_LINENO[0]} $script" >|"$SHAPESPEC_PROGRAMS/.line" || :
    fi
    [[ $command == "source "* || $command == ". "* ]] && [[ $command != *[\<\>]\(* ]] || return 0
    (
        eval "set -- ${command#* }" && [[ ! -e $1 ]] && ! type -P -- "$1" &&
            [[ ${1##*/} == activate || ($1 == /* && $1 != "$PWD"/*) ]] &&
            echo "$1" >>"$SHAPESPEC_PROGRAMS/.skipped"
    ) >/dev/null || return 0
    eval 'source() { unset -f source .; }; function . { unset -f source .; }' || :
}

_shapespec_folder=$PWD
# Its last argument keeps `$_` as it was.
trap '{ _shapespec_before_command "$@" "$_"; } 2>/dev/null' DEBUG
