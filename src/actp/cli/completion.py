"""`actp completion`: a shell's script, which calls this command again at each Tab."""

import click

from actp.cli._completer import complete, split_line

# Each falls back on file names. With no terminal on stdin or stderr, ssh asks for no password.
_SCRIPTS = {
    "bash": """\
_actp() {
    local word
    COMPREPLY=()
    while IFS= read -r word; do
        COMPREPLY+=("$word")
    done < <(actp completion bash --line "${COMP_LINE:0:COMP_POINT}" --word "$2" \\
        </dev/null 2>/dev/null)
}
complete -o default -F _actp actp""",
    "zsh": """\
_actp() {
    local line="${words[1,CURRENT-1]} $PREFIX"
    local -a found=(${(f)"$(actp completion zsh --line "$line" </dev/null 2>/dev/null)"})
    if (( $#found )); then _describe actp found; else compset -P '-*='; _files; fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
compdef _actp actp""",
    "fish": """\
function __actp_complete
    set -l line (commandline --current-process --cut-at-cursor | string collect)
    actp completion fish --line "$line" </dev/null 2>/dev/null | string match --entire --regex .
    or __fish_complete_path (commandline --current-token)
end
complete --command actp --no-files --arguments '(__actp_complete)'""",
}


@click.command()
@click.argument("shell", type=click.Choice(list(_SCRIPTS)))
@click.option("--line", hidden=True)
@click.option("--word", hidden=True, default="")
def command(shell: str, line: str | None, word: str) -> None:
    """Print the script that makes Tab complete actp's commands.

    \b
    bash, in ~/.bashrc                    eval "$(actp completion bash)"
    zsh, in ~/.zshrc                      eval "$(actp completion zsh)"
    fish, in ~/.config/fish/config.fish   actp completion fish | source

    Tab completes commands, flags, remotes, AGENT@SERVER, and recent sessions' ids and titles. It
    waits up to 1.5 s for servers, and leaves out titles that would need quotes.
    """
    if line is None:
        click.echo(_SCRIPTS[shell])
        return
    *before, begun = split_line(line)
    for text, description in complete(before[1:], begun).items():
        if shell == "bash":  # it replaces only what follows a sign such as @ or =
            click.echo(text.removeprefix(begun.removesuffix(word)))
        elif shell == "zsh":
            click.echo(text.replace(":", "\\:") + (description and f":{description}"))
        else:
            click.echo(f"{text}\t{description}")
