name: Check an op

on:
  issue_comment:
    types: [created]

permissions: {}

jobs:
  request:
    if: github.event.issue.pull_request && startsWith(github.event.comment.body, '/test')
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: write
    outputs:
      op: ${{ steps.read.outputs.op }}
      runner: ${{ steps.read.outputs.runner }}
      backend: ${{ steps.read.outputs.backend }}
      head: ${{ steps.read.outputs.head }}
      base: ${{ steps.read.outputs.base }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: read
        run: python3 .github/op_check.py request
        env:
          GITHUB_TOKEN: ${{ github.token }}

  # The only job that runs the pull request's code. Its token can read and nothing else.
  check:
    needs: request
    if: needs.request.outputs.op
    runs-on: [self-hosted, "${{ needs.request.outputs.runner }}"]
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ needs.request.outputs.head }}
          fetch-depth: 0
          persist-credentials: false
      - name: Test and time the op, before and after
        env:
          OP: ${{ needs.request.outputs.op }}
          BACKEND: ${{ needs.request.outputs.backend }}
          BASE: ${{ needs.request.outputs.base }}
          PYTHONPATH: src
        run: |
          mkdir "$RUNNER_TEMP/results"
          python3 -m tritops check "$OP" --backend "$BACKEND" --base "$(git merge-base "$BASE" HEAD)" \
            --keep "$RUNNER_TEMP/results" --out "$RUNNER_TEMP/results/report.md"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: ${{ runner.temp }}/results

  report:
    needs: [request, check]
    if: always() && needs.request.outputs.op
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        continue-on-error: true
        with:
          name: results
          path: ${{ runner.temp }}/results
      - run: python3 .github/op_check.py report "$RUNNER_TEMP/results/report.md"
        env:
          GITHUB_TOKEN: ${{ github.token }}
          HEAD_SHA: ${{ needs.request.outputs.head }}
          OUTCOME: ${{ needs.check.result }}
