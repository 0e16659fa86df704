#!/bin/sh
# A guest's first process. /run/rig is a folder of the host, with command.sh in it.
# The kernel passes on GUEST, ADDRESS and MTU from its command line.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
ln -s /proc/self/fd /dev/fd
mkdir -m 1777 /dev/shm /run/tmp
exec </dev/null >"$(echo /dev/vport*p1)" 2>"$(echo /dev/vport*p2)"

busybox hostname "guest$GUEST"
ip link set lo up
ip address add "$ADDRESS/24" dev eth0
ip link set eth0 mtu "$MTU" up
sh /run/rig/provision.sh "$ADDRESS" && sh /run/rig/command.sh
echo $? >/run/rig/status
busybox poweroff -f
