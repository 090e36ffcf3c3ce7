"""`finfarm campaigns`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from finfarm.cli.options import Db, Json

app = typer.Typer()


@app.command()
def campaigns(
    serve: Annotated[
        str | None, Option(metavar="LABEL", help="Let `find` answer from this campaign before any other.")
    ] = None,
    withdraw: Annotated[
        str | None, Option(metavar="LABEL", help="Stop serving this campaign. Its results are kept.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the tuning campaigns, serve one, or withdraw one."""
    from finfarm.cli import tables
    from finfarm.cli.inputs import open_existing

    with open_existing(db) as store:
        if withdraw is not None:
            store.campaigns.withdraw(withdraw)
        if serve is not None:
            store.campaigns.serve(serve)
        found = store.campaigns.all()
    if as_json:
        print(json.dumps({"campaigns": [asdict(campaign) for campaign in found]}, indent=2))
    else:
        rows = ([c.label or "(no label)", c.tunings, "yes" if c.served else "no"] for c in found)
        tables.table(["campaign", ">problems", "served"], rows)
