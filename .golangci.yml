version: "2"
run:
  timeout: 15m
  build-tags: [rdma]
linters:
  default: standard
  enable: [errorlint, misspell, nolintlint, unconvert, wastedassign]
  settings:
    errcheck:
      exclude-functions:
        - fmt.Fprintf # to a tabwriter or a buffer, whose error comes at the end
        - fmt.Fprintln
    errorlint:
      errorf: false # %v is how an inner error is kept out of errors.Is
    staticcheck:
      dot-import-whitelist: [github.com/doorbell/doorbell/internal/testjob]
  exclusions:
    rules:
      - linters: [errcheck]
        source: '^\s*defer \S+\.Close\(\)$'
formatters:
  enable: [gofmt]
