"""`actp status`: what the server is doing."""

import click

from actp.cli import _tables
from actp.cli._common import config_option
from actp.client.admin import Admin
from actp.client.text import one_line
from actp.config.last_run import load_despite_mistakes


@click.command("status")
@_tables.json_option
@config_option
def command(as_json: bool, config: str | None) -> None:
    """Show what the server on this machine is doing."""
    status = Admin.find(config).status()
    _, mistake = load_despite_mistakes(config)
    if mistake and not status["problem"]:  # the server has not read the file yet
        status["problem"] = mistake
    if as_json:
        _tables.print_json(status)
        return
    _print_server(status)
    _print_activity(status)
    click.echo()
    _print_questions(status["questions"])


def _print_server(status: _tables.Row) -> None:
    click.echo(
        f"actp {status['version']} at {status['url']}, "
        f"process {status['pid']}, up {_tables.age(status['startedAt'])}"
    )
    if tunnel := status.get("tunnel"):
        shown = f"{tunnel['url']} ({tunnel['state']})" if tunnel["url"] else tunnel["state"]
        click.echo(one_line(f"Tunnel: {shown}. {tunnel['error']}".removesuffix(". ")))
    if fleet := status.get("fleet"):
        click.echo(f"Fleet host {fleet['name']}: {one_line(fleet['problem'] or 'connected')}")
    if status["problem"]:
        click.secho(f"Problem: {one_line(status['problem'])}", fg="red")


def _print_activity(status: _tables.Row) -> None:
    click.echo()
    _tables.print_rows(
        ["AGENT", "STATUS", "PROCESSES", "NOTE"],
        (_agent_row(agent, status["runs"]) for agent in status["agents"]),
    )
    if status["links"]:
        click.echo()
        _tables.print_links(status["links"])
    if live := [session for session in status["sessions"] if session["state"] != "stopped"]:
        click.echo()
        _tables.print_sessions(live, status["sessions"])


def _print_questions(questions: list[_tables.Row]) -> None:
    if not questions:
        click.echo("Nothing is waiting for an answer.")
        return
    _tables.print_rows(
        ["WAITING", "AGENT", "SESSION", "QUESTION"],
        map(_question_row, questions),
    )
    click.echo("Answer with `actp attach AGENT@SERVER SESSION`.")


def _question_row(question: _tables.Row) -> list[object]:
    title = question["title"] or question["method"]
    return [_tables.age(question["since"]), question["agent"], question["session"], title]


def _agent_row(agent: _tables.Row, runs: list[_tables.Row]) -> list[object]:
    own_runs = [run for run in runs if run["agent"] == agent["id"]]
    spares = sum(run["spare"] for run in own_runs)
    processes = str(len(own_runs) - spares)
    if spares:
        processes += f" + {spares} spare"
    hint = agent.get("authHint") if agent["status"] == "auth_required" else None
    return [agent["id"], agent["status"], processes, agent.get("error") or hint]
