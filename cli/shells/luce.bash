# Completion of luce for bash. Save it as ~/.local/share/bash-completion/completions/luce

_luce() {
    local words found
    # Not COMP_WORDS, which is split at every "=". The mark keeps an empty last word.
    IFS=$' \t' read -a words <<<"${COMP_LINE:0:COMP_POINT}_"
    words[-1]=${words[-1]%_}
    # Readline replaces only what follows the last "=" or ":".
    local breaks=${COMP_WORDBREAKS//[^=:]/}
    local kept=${words[-1]%"${words[-1]##*[$breaks]}"}
    COMPREPLY=()
    while IFS= read -r found; do
        [[ $found == *[=.] ]] && compopt -o nospace
        printf -v found %q "${found#"$kept"}"
        COMPREPLY+=("$found")
    done < <("${1/#\~\//$HOME/}" completion --next -- "${words[@]:1}" 2>/dev/null)
}

complete -o default -F _luce luce
