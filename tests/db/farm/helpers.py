from finfarm.db.farm import Item, Submission, Work


def submit(jobs, *names, priority=0, key=None, limit=100):
    items = [Item(Work("tune", "queue", {"name": name}), {"where": name}) for name in names]
    return jobs.submit(Submission("tune", items, [], "".join(names), priority, key), limit)


def dispatched(tasks):
    found = []
    tasks.dispatch(lambda _, row: found.append((row.id, row.round)), 100)
    return found


def claim_all(tasks):
    return [tasks.claim(*workflow, "worker") for workflow in dispatched(tasks)]
