version: "2"
linters:
  default: standard
  enable: [errorlint, gocritic, lll, nilerr, revive, unconvert, unparam]
  settings:
    lll:
      line-length: 120
      tab-width: 4
  exclusions:
    rules:
      # A test has whole commands and messages on one line, so that a search finds them.
      - linters: [lll]
        path: ((^|/)test/|_test\.go$)
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
