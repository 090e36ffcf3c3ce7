"""`finfarm diff`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from finfarm.cli.options import Db, Json

app = typer.Typer()

SIDE = "A database's path or URL, or the label of a campaign in --db."


@app.command()
def diff(
    old: Annotated[str, Argument(metavar="OLD", help=SIDE)],
    new: Annotated[str, Argument(metavar="NEW", help=SIDE)],
    tolerance: Annotated[
        float, Option(min=0, max=1000, metavar="PERCENT", help="A smaller change counts as noise.")
    ] = 3,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Compare the winners of two databases or campaigns.

    The exit status is 1 if any got worse.
    """
    from finfarm.cli import report, tables
    from finfarm.cli.inputs import open_existing
    from finfarm.core import RefusedError
    from finfarm.db.connection import describe, locate
    from finfarm.db.postgres_url import is_server
    from finfarm.jobs.exchange.diff import Side, diff

    def side(name: str) -> Side:
        if Path(name).is_file() or is_server(name):
            return Side(stores.enter_context(open_existing(name)))
        store = stores.enter_context(open_existing(db))
        if name not in (campaign.label for campaign in store.campaigns.all()):
            raise RefusedError(
                f"{name!r} is neither a database file nor a campaign in {describe(locate(db))}"
            )
        return Side(store, name)

    if not tolerance >= 0:
        raise RefusedError(f"the tolerance must be a percentage, not {tolerance}")
    with ExitStack() as stores:
        changes = diff(side(old), side(new), tolerance / 100)
    report.finish(changes, as_json, tables.changed)
