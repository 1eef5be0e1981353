# type.zsh SHELL SETUP LINE types a line into a shell on a terminal, and prints its words as <a><b>.
zmodload zsh/zpty
zpty shell ${=1}
zpty -w shell "$2; printf 'is%s\n' ready"
# Until the prompt is back the terminal would take a tab for itself.
zpty -w shell "printf 'was%s\n' ready"
zpty -r shell seen '*wasready*'
zpty -w shell "$3"$'\C-a'"printf '<%s>' "$'\C-e'"; printf 'all%s\n' done"
zpty -r shell seen '*alldone*'
print -r -- $seen
zpty -d shell
