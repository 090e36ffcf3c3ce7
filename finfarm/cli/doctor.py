"""`finfarm doctor`."""

import typer

from finfarm.cli.options import Db, Json

app = typer.Typer()


@app.command()
def doctor(db: Db = None, as_json: Json = False) -> None:
    """Check this machine's database, compilers and devices."""
    from finfarm.cli import report
    from finfarm.jobs.doctor import Checkup, examine

    checks = []
    for check in examine(db):
        checks.append(check)
        if not as_json:
            print(f"{'ok' if check.ok else 'FAILED':<7} {check.name:<16} {check.detail}", flush=True)
    status = report.DONE if all(check.ok for check in checks) else report.FAILED
    report.exit_with(Checkup(checks=checks) if as_json else None, status=status)
