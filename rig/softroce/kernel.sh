#!/bin/bash
# Makes vmlinuz and initrd in the current folder, from Debian's kernel package. It needs no rights.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# Debian 12 has Linux 6.12 under a name of its own.
image=$(apt-cache depends linux-image-6.12-amd64 linux-image-amd64 2>/dev/null | awk '$1 == "Depends:" && !found++ {print $2}' || true)
[ -n "$image" ] || { echo "apt knows of no kernel package; run apt-get update" >&2; exit 1; }
apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$image"
dpkg-deb --extract ./*.deb package
[ -d package/lib/modules ] || ln -s usr/lib package/lib
version=$(ls package/lib/modules)
depmod --basedir package "$version"
mv package/boot/vmlinuz-* vmlinuz

mkdir -p initramfs/{bin,modules,root}
cp /bin/busybox initramfs/bin
modprobe --dirname package --set-version "$version" --show-depends --all \
	virtio_pci virtio_console virtio_net 9pnet_virtio 9p crc32_generic rdma_rxe sch_netem veth 8021q |
	awk '$1 == "insmod" && !listed[$2]++ {print $2}' |
	while read -r module; do
		name=$(basename "${module%.xz}")
		xz --decompress --force --stdout "$module" >"initramfs/modules/$name"
		echo "$name"
	done >initramfs/modules/order

cat >initramfs/init <<'INIT'
#!/bin/busybox sh
set -e
while read -r name; do busybox insmod "/modules/$name"; done </modules/order
busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=262144 root /root
busybox mount -t tmpfs run /root/run
busybox mkdir /root/run/rig
busybox mount -t 9p -o trans=virtio rig /root/run/rig
exec busybox switch_root /root /bin/sh /run/rig/boot.sh
INIT
chmod +x initramfs/init
(cd initramfs && find . | cpio --quiet --create --format newc) >initrd
rm -r package initramfs ./*.deb
