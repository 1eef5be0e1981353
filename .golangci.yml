version: "2"
linters:
  default: standard
  enable: [bodyclose, copyloopvar, durationcheck, errorlint, gocritic, intrange, misspell, nilerr, revive, unconvert, unparam, usestdlibvars]
  settings:
    errcheck:
      exclude-functions:
        # `go pilot.Run(ctx)` is the documented use: Run fails only when raft has shut down.
        - (*github.com/autopilot/autopilot.Autopilot).Run
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
