# `make` builds the commands into bin/. `make test` sets the machine up and runs every test.

GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# Installs those of its Debian packages that are missing.
define apt
@missing=$$(for p in $(1); do dpkg-query -W -f '$${Status}' $$p 2>/dev/null | grep -q 'ok installed' || echo $$p; done); \
	[ -z "$$missing" ] || { $(SUDO) apt-get update -qq && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $$missing; }
endef

# Some tests make namespaces, so the test programs run as root; the builds do not.
GOTEST := DOORBELL_TEST_ALL=1 go test -count=1 -timeout 10m $(if $(SUDO),-exec 'sudo -E env "PATH=$(PATH)"')
LIBRARY = $(filter-out %/bench,$(shell go list ./...))

.PHONY: build test test-plain test-race test-arm64 test-peers setup setup-peers lint bench

build:
	go build -o bin/ ./cmd/...

test: test-plain test-race test-arm64 test-peers

test-plain: setup
	$(GOTEST) $(LIBRARY)

test-race: setup
	$(GOTEST) -race $(LIBRARY)

test-arm64: setup
	GOARCH=arm64 go vet ./...
	GOARCH=arm64 go test -count=1 -exec qemu-aarch64-static -run 'Ring|Copy|Conformance/one' ./hal/shm ./internal/kernel

test-peers: setup-peers
	DOORBELL_TEST_ALL=1 go test -count=1 ./bench

setup:
	$(call apt,gcc libc6-dev qemu-user-static)

setup-peers:
	$(call apt,gcc libc6-dev openmpi-bin libopenmpi-dev mpich libmpich-dev ucx-utils)

lint:
	go vet ./...
	go run $(GOLANGCI_LINT) run ./...

bench:
	go run ./bench
