# Completion of luce for fish. Save it as ~/.config/fish/completions/luce.fish

function __luce_words
    set -l words (commandline -opc)
    set -l current (commandline -ct | string unescape)
    set -l program (string replace -r '^~/' '' -- $words[1])
    and set program $HOME/$program
    set -g __luce_found ($program completion --next -- $words[2..] "$current" 2>/dev/null)
    set -q __luce_found[1]
end

# Where luce has no word to offer, fish offers files.
complete -c luce -n __luce_words -f -a '$__luce_found'
