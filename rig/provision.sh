#!/bin/sh
# Gives a Debian machine a soft-RoCE device, rxe0, on the interface that has ADDRESS.
# The Vagrant machines and the QEMU guests both run it, as root, at every boot.
#
# Usage: provision.sh ADDRESS
set -eu
address=$1

missing=
for package in iproute2 ibverbs-providers ibverbs-utils perftest; do
	[ -e "/var/lib/dpkg/info/$package.list" ] || [ -e "/var/lib/dpkg/info/$package:amd64.list" ] ||
		[ -e "/var/lib/dpkg/info/$package:arm64.list" ] || missing="$missing $package"
done
if [ -n "$missing" ]; then
	apt-get update -qq
	# shellcheck disable=SC2086 # one word for each package
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
fi

interface=$(ip -o address show to "$address" | cut -d ' ' -f 2)
if [ -z "$interface" ]; then
	echo "provision.sh: no interface has the address $address" >&2
	exit 1
fi
[ -d /sys/module/rdma_rxe ] || modprobe rdma_rxe
[ -d /sys/class/infiniband/rxe0 ] || rdma link add rxe0 type rxe netdev "$interface"
chmod a+rw /dev/infiniband/uverbs*

# The kernel fills the address table in a moment after the device appears.
tries=0
until grep -qs ':ffff:' /sys/class/infiniband/rxe0/ports/1/gids/[0-3]; do
	tries=$((tries + 1))
	if [ $tries -gt 100 ]; then
		echo "provision.sh: rxe0 got no IPv4 GID" >&2
		exit 1
	fi
	sleep 0.1
done
