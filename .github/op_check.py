"""The logic of workflows/op-check.yml: reads a `/test OP:RUNNER` comment, and posts the report.

It runs from the default branch, never from a pull request, and needs only the standard library.
"""

import json
import os
import re
import sys
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

RUNNERS = Path(__file__).with_name("runners.json")  # A self-hosted runner's label, and its backend.
COMMAND = re.compile(r"/test[ \t]+([a-z_][a-z0-9_]{0,63}):([a-z0-9][a-z0-9-]{0,63})", re.IGNORECASE | re.ASCII)
MAX_REPORT = 60_000  # GitHub refuses a comment of more than 65,536 characters.


class Refusal(Exception):
    """Its text is ours alone, and is posted as the answer."""


def api(path: str, body: dict[str, str] | None = None) -> Any:
    request = urllib.request.Request(
        f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}/{path}",
        json.dumps(body).encode() if body else None,
        {"Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=30) as response:
        return json.load(response)


def may_write(login: str) -> bool:
    return api(f"collaborators/{urllib.parse.quote(login, safe='')}/permission")["permission"] in ("admin", "write")


def job_for(event: dict[str, Any]) -> dict[str, str]:
    runners, comment = json.loads(RUNNERS.read_bytes()), event["comment"]
    if not (match := COMMAND.fullmatch(comment["body"].strip().splitlines()[0].strip())):
        raise Refusal("Write `/test OP:RUNNER` on a line of its own, as in `/test add:h100`.")
    op, runner = match[1].lower(), match[2].lower()
    if runner not in runners:
        raise Refusal(f"The runners are {', '.join(f'`{name}`' for name in runners)}.")
    pull = api(f"pulls/{int(event['issue']['number'])}")
    # Code that arrived after the comment is not the code that its writer has read.
    if pull["head"]["repo"] is None or pull["head"]["repo"]["pushed_at"] >= comment["created_at"]:
        raise Refusal("The branch's repository is gone, or has changed since the comment. Please ask again.")
    return {
        "op": op,
        "runner": runner,
        "backend": runners[runner],
        "head": pull["head"]["sha"],
        "base": pull["base"]["sha"],
    }


def post(event: dict[str, Any], text: str) -> None:
    api(f"issues/{int(event['issue']['number'])}/comments", {"body": text})


def request(event: dict[str, Any]) -> None:
    """Someone without write access gets neither a run nor an answer."""
    asks = event["comment"]["body"].lower().split()[:1] == ["/test"] and "pull_request" in event["issue"]
    if not asks or not may_write(event["comment"]["user"]["login"]):
        return
    try:
        job = job_for(event)
    except Refusal as refusal:
        return post(event, str(refusal))
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as outputs:
        outputs.writelines(f"{name}={value}\n" for name, value in job.items())


def objection(outcome: str, report: str) -> str | None:
    """A pass needs both the job's success and a report that says so."""
    if not report.strip():
        return f"the job ended without a report, in {outcome}"
    if outcome != "success":
        return f"the job's outcome is {outcome}"
    return None if report.splitlines()[0].endswith(": passed") else "the report does not say that the op passed"


def report(event: dict[str, Any], file: str) -> None:
    """The pull request's code wrote the report, so it may hold tables but no mentions, links, images or HTML."""
    text, outcome = "", os.environ["OUTCOME"]
    if Path(file).is_file():
        with open(file, encoding="utf-8", errors="replace") as source:
            text = source.read(MAX_REPORT)
    cause = objection(outcome, text)
    text = re.sub(r"[@<&\]]|:(?=/)|www(?=\.)", "\\g<0>\u2060", text)
    text = text if len(text) < MAX_REPORT else f"{text[:MAX_REPORT]}\n\nThe rest is among the run's files."
    run = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}".format_map(os.environ)
    verdict = f"failed: {cause}" if cause else "passed"
    post(event, f"[This run]({run}) of {os.environ['HEAD_SHA']} {verdict}.\n\n{text}")
    if cause and outcome != "failure":  # A job that ended in failure has failed the run already.
        sys.exit(cause)


if __name__ == "__main__":
    steps: dict[str, Any] = {"request": request, "report": report}
    steps[sys.argv[1]](json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes()), *sys.argv[2:])
