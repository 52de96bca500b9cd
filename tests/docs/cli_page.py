"""docs/cli.md, made from the commands themselves. `make docs` writes it."""

import inspect
import re
from pathlib import Path

import click

from psrpc.cli.main import COMMANDS, main
from psrpc.cli.options import log_options, metrics_options, scheduler_option, security_options
from psrpc.cli.plugins import plugin_option
from psrpc.cli.reading import reading_options
from psrpc.cli.train import job_options

PAGE = Path(__file__).parents[2] / "docs" / "cli.md"
INTRODUCTION = """\
# Command line

<!-- Made from the commands by `make docs`. To change this page, edit psrpc/cli/. -->

`psrpc COMMAND --help` prints the same text as this page.

- Where a flag has a variable, you can set either, and the flag wins.
- `--scheduler HOST:PORT`, or `PSRPC_SCHEDULER`, is the scheduler's address. Separate several with commas.
- Every command takes the [log flags](#log-flags).
- A `SIZE` is written as `512MB` or `4GiB`. KB, MB, GB and TB are powers of 1000. KiB, K and the like are powers
  of 1024."""
SHARED = {
    "Training flags": job_options,
    "Reading flags": reading_options,
    "Service flags": lambda command: metrics_options(plugin_option(command)),
    "Security flags": security_options,
    "Log flags": log_options,
}


def markdown(text):
    """Help text as a paragraph or a cell. Flags and variables become code, and nothing else becomes markup."""
    code = r"(`[^`]+`|(?<![\w-])--[a-z][\w-]*|\b(?:PSRPC|PS|DMLC)_[\w=]+)"
    parts = re.split(code, " ".join(text.replace("\b", "").split()))
    return "".join(
        f"`{part.strip('`')}`" if index % 2 else re.sub(r"([|*])", r"\\\1", part).replace("<", "&lt;")
        for index, part in enumerate(parts)
    )


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def allowed(numbers):
    return f"At least {numbers.min}." if numbers.max is None else f"From {numbers.min} to {numbers.max}."


def flag_row(option, context):
    names = ", ".join(f"`{name}`" for name in option.opts + option.secondary_opts)
    if not option.is_flag:
        value = option.make_metavar(context).replace("INTEGER RANGE", "N").replace("FLOAT RANGE", "NUMBER")
        choices = value.strip("[]") if isinstance(option.type, click.Choice) else value
        names += " " + " or ".join(f"`{choice}`" for choice in choices.split("|"))
    text = re.sub(r"\[default: ([^]]*)\](?!$)", r"(default: \1)", option.help or "")
    text, _, stated = text.partition("[default: ")
    extra = option.get_help_extra(context)
    default = stated.removesuffix("]") or extra.get("default")
    default = f"`{default}`" if default and not stated else default
    notes = [
        "Required." if option.required else "",
        f"Default: {default}." if default else "",
        allowed(option.type) if "range" in extra else "",
    ]
    return [names, f"`{option.envvar}`" if option.envvar else "", markdown(" ".join([text, *notes]))]


def flag_rows(options, context):
    return [flag_row(each, context) for each in options if isinstance(each, click.Option) and not each.hidden]


def added_by(decorator, context):
    return flag_rows(decorator(click.Command("")).params[::-1], context)


def flags(rows):
    return table(["Flag", "Variable", "Meaning"], rows)


def shared_rows(context):
    """By title. A flag that two groups have belongs to the later one."""
    groups, taken = {}, []
    for title, decorator in reversed(SHARED.items()):
        groups[title] = [row for row in added_by(decorator, context) if row not in taken]
        taken += groups[title]
    return dict(reversed(groups.items()))


def section(name, command, shared, context):
    rows, usage = flag_rows(command.params, context), command.collect_usage_pieces(context)
    if (scheduler := added_by(scheduler_option, context)[0]) in rows:
        rows.remove(scheduler)
        usage.insert(0, "--scheduler HOST:PORT")
    titles = [title for title, group in shared.items() if all(row in rows for row in group)]
    own = [row for row in rows if not any(row in shared[title] for title in titles)]
    links = [
        f"[{title.lower()}](#{title.lower().replace(' ', '-')})" for title in titles if title != "Log flags"
    ]
    return [
        f"## psrpc {name}",
        f"```text\npsrpc {name} {' '.join(usage)}\n```",
        *map(markdown, inspect.cleandoc(command.help).split("\n\n")),
        *([flags(own)] if own else []),
        *([f"Also: {', '.join(links)}."] if links else []),
    ]


def render():
    context = click.Context(main, show_default=True)
    commands = {name: main.get_command(context, name) for name in COMMANDS}
    shared = shared_rows(context)
    summaries = [
        [f"[`{name}`](#psrpc-{name})", markdown(command.get_short_help_str(200))]
        for name, command in commands.items()
    ]
    parts = [INTRODUCTION, table(["Command", "What it does"], summaries)]
    for name, command in commands.items():
        parts += section(name, command, shared, context)
    for title, rows in shared.items():
        parts += [f"## {title}", flags(rows)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
