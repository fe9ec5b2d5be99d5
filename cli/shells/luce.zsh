#compdef luce
# Completion of luce for zsh. Save it as _luce in a folder of $fpath, or source it after compinit.

_luce() {
    local -a found
    found=(${(f)"$(${${(Q)words[1]}/#\~\//$HOME/} completion --next -- "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)"})
    if (( $#found )); then
        compadd -S '' -- ${(M)found:#*[=.]}
        compadd -- ${found:#*[=.]}
    else
        compset -P 1 '*='
        _files
    fi
}

if [[ $funcstack[1] == _luce ]]; then
    _luce "$@"
else
    compdef _luce luce
fi
