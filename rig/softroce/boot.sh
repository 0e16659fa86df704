#!/bin/sh
# A guest's first process. /run/rig is a folder of the host, with command.sh in it.
# The kernel passes on GUEST, ADDRESS and MTU from its command line.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
ln -s /proc/self/fd /proc/self/fd/0 /proc/self/fd/1 /proc/self/fd/2 /dev/
mv /dev/0 /dev/stdin && mv /dev/1 /dev/stdout && mv /dev/2 /dev/stderr
mkdir -m 1777 /dev/shm /run/tmp

# The ports to the host can be opened only once, so the command gets pipes.
mkfifo -m 666 /run/out /run/err
cat /run/out >"$(echo /dev/vport*p1)" &
cat /run/err >"$(echo /dev/vport*p2)" &
exec </dev/null >/run/out 2>/run/err

busybox hostname "guest$GUEST"
ip link set lo up
ip address add "$ADDRESS/24" dev eth0
ip link set eth0 mtu "$MTU" up
sh /run/rig/provision.sh "$ADDRESS" && sh /run/rig/command.sh
echo $? >/run/rig/status

# Give the output time to leave; what the command left running may hold the pipes for ever.
exec >/dev/null 2>&1
(sleep 2 && busybox poweroff -f) &
while busybox pidof cat; do sleep 0.05; done
busybox poweroff -f
