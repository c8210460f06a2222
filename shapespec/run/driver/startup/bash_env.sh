# Each bash that a job starts reads this first. Before every command, it puts our folders back on
# the paths, notes the line for the report, and passes over an environment that is not here.

[ -z "${SHAPESPEC_BASH_ENV-}" ] || [ ! -f "$SHAPESPEC_BASH_ENV" ] || . "$SHAPESPEC_BASH_ENV"

_shapespec_before_command() {
    [[ ${PATH-} == "$SHAPESPEC_PROGRAMS":* ]] || PATH=$SHAPESPEC_PROGRAMS:${PATH-}
    [[ :${PYTHONPATH-}: == *:"$SHAPESPEC_STARTUP":* ]] ||
        export PYTHONPATH=$SHAPESPEC_STARTUP${PYTHONPATH:+:$PYTHONPATH}
    local script=${BASH_SOURCE[1]-} command=$BASH_COMMAND
    # `$1` has the last pipeline's statuses, and 127 is that of a program which is not here.
    if [[ " $1 " == *" 127 "* && $_shapespec_line ]]; then
        [[ $_shapespec_missed ]] || echo "$_shapespec_line" >>"$SHAPESPEC_PROGRAMS/.missing" || :
        _shapespec_missed=1
    else
        _shapespec_missed=
    fi
    shift # the rest are the script's own arguments, and `$_`
    # While one of the script's own traps runs, the command stays the one that led to it.
    if [[ -n $script && $script != "$SHAPESPEC_STARTUP"/* && $command != "$_shapespec_last" ]]; then
        [[ $script == /* || -e $_shapespec_folder/$script ]] || script=$PWD/$script
        [[ $script == /* ]] || script=$_shapespec_folder/$script
        _shapespec_line="${BASH_LINENO[0]} $script" _shapespec_last=$command
        ((BASH_SUBSHELL)) || echo "$_shapespec_line" >|"$SHAPESPEC_PROGRAMS/.line" || :
    fi
    # Functions would inherit this kind of trap along with ours.
    [[ $command != "trap "*RETURN* ]] || set +T
    [[ $command == "source "* || $command == ". "* ]] && [[ $command != *[\<\>]\(* ]] || return 0
    (
        eval "set -- ${command#* }" && [[ ! -e $1 ]] && ! type -P -- "$1" &&
            [[ ${1##*/} == activate || ($1 == /* && $1 != "$PWD"/*) ]] &&
            echo "$1" >>"$SHAPESPEC_PROGRAMS/.skipped"
    ) >/dev/null || return 0
    eval 'source() { unset -f source .; }; function . { unset -f source .; }' || :
}

# The profile of a login shell may have set the PATH anew.
if shopt -q login_shell && [[ ${SHAPESPEC_SCRIPTS-} && :$PATH: != *:"$SHAPESPEC_SCRIPTS":* ]]; then
    PATH=$SHAPESPEC_SCRIPTS:$PATH
fi

_shapespec_folder=$PWD _shapespec_line= _shapespec_last= _shapespec_missed=
set -T # also in functions, subshells and sourced files
# Its last argument keeps `$_` as it was.
trap '{ _shapespec_before_command "${PIPESTATUS[*]-}" "$@" "$_"; } 2>/dev/null' DEBUG
