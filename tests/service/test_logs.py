import json
import logging

from finfarm.service.logs import JsonFormatter

WRITE = "w" * 20


def test_a_log_line_is_json_with_no_secret():
    error = ValueError('the password is a"b')
    fields = {
        "msg": "sent %s\n",
        "args": (WRITE,),
        "exc_info": (ValueError, error, None),
        "task": 7,
        "why": error,
    }
    line = JsonFormatter([WRITE, 'a"b'], worker="w").format(logging.makeLogRecord(fields))
    event = json.loads(line)
    assert "\n" not in line
    assert (event["message"], event["task"], event["worker"]) == ("sent ***\n", 7, "w")
    assert (event["why"], event["exception"]) == ("the password is ***", "ValueError: the password is ***")
