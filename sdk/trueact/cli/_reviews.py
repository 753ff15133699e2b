"""`trueact reviews`."""

import dataclasses
from typing import Annotated

import typer

import trueact
from trueact._values.contents import parsed
from trueact.cli._ledger import in_namespace, with_ledger
from trueact.cli._options import AsJson, By
from trueact.cli._terminal import inline, say, say_json, say_table

app = typer.Typer(no_args_is_help=True, help="Answer the questions that a panel could not.")

_Id = Annotated[str, typer.Argument(metavar="ID", help="A review's id, or the start of it.")]


@app.command("list")
@with_ledger
def list_reviews(
    every: Annotated[bool, typer.Option("--all", help="Resolved reviews too.")] = False,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's reviews.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the questions that wait for a person, oldest first."""
    reviews = trueact.consensus.find_reviews(include_resolved=every, tenant=tenant)
    rows = [["ID", "QUEUED (UTC)", "PANEL", "TENANT", "ANSWER", "QUESTION"]]
    for each in reviews:
        answer = "" if each.answer is None else inline(each.answer, 20)
        where = [f"{each.history[0][0]:%Y-%m-%d %H:%M}", each.panel, each.tenant or ""]
        rows.append([each.id[:12], *where, answer, inline(each.question, 80)])
    if as_json:
        say_json([dataclasses.asdict(each) for each in reviews])
    elif reviews:
        say_table(rows)
    else:
        say(f"No {'matching' if every or tenant else 'waiting'} reviews{in_namespace()}.")


@app.command()
@with_ledger
def show(reference: _Id, as_json: AsJson = False) -> None:
    """Show one question, with each agent's vote."""
    review = trueact.consensus.get_review(reference)
    if as_json:
        say_json(dataclasses.asdict(review))
        return
    for name in ("id", "panel", "tenant", "run", "question", "margin", "answer"):
        if (value := getattr(review, name)) is not None:
            say(f"{name:<9} {inline(round(value, 3) if name == 'margin' else value, 40_000)}")
    say()
    votes = [
        [v.agent, "" if v.confidence is None else f"{v.confidence:.2f}", inline(v.answer, 2000)]
        for v in review.votes
    ]
    say_table([["AGENT", "CONFIDENCE", "ANSWER"], *votes])
    say()
    say_table([[f"{at:%Y-%m-%d %H:%M:%S} UTC", *rest] for at, *rest in review.history])


@app.command()
@with_ledger
def resolve(
    reference: _Id,
    answer: Annotated[str, typer.Argument(help="JSON, such as 42 or true. All else is text.")],
    reason: Annotated[str, typer.Option(help="How you know.")] = "",
    by: By = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier answer.")] = False,
    as_json: AsJson = False,
) -> None:
    """Give the answer that the panel will return when it is asked this again."""
    review = trueact.consensus.resolve_review(
        reference, parsed(answer), reason=reason, by=by, force=force
    )
    if as_json:
        say_json(dataclasses.asdict(review))
    else:
        say(f"{review.id} is resolved. Its answer is {inline(review.answer, 200)}.")
