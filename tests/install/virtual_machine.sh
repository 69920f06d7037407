#!/bin/bash
# Boots Debian's kernel and this machine's systemd in QEMU, with no network, and runs FOLDER/test there.
# The guest has this machine's files under a layer that takes every change, and FOLDER at /mnt.
# Usage: virtual_machine.sh KERNEL.deb FOLDER [KERNEL_ARGUMENT]
set -euo pipefail
folder=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
dpkg-deb --fsys-tarfile "$1" | tar x -C "$work" --wildcards './boot/vmlinuz-*' \
    '*/drivers/virtio/*' '*/9p/*' '*/overlayfs/*' '*/netfs/*' '*/fscache/*'
cd "$work"
mkdir -p initrd/bin
cp "$(command -v busybox)" initrd/bin/
mv lib initrd/

cat >initrd/init <<'E'
#!/bin/busybox sh
set -e
/bin/busybox --install /bin
depmod
modprobe -a virtio_pci 9pnet_virtio 9p overlay
mkdir /lower /layer /new
options=trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro
mount -t 9p -o $options root /lower
mount -t tmpfs tmpfs /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/lower,upperdir=/layer/upper,workdir=/layer/work overlay /new
mount -t 9p -o $options folder /new/mnt
cd /new
rm -rf etc/systemd/system/* lib/systemd/system/*.wants lib/systemd/system-generators .dockerenv \
    etc/covey var/lib/covey* usr/bin/covey usr/local/bin/covey
: >etc/fstab
: >etc/machine-id
cat >etc/systemd/system/test.service <<'U'
[Unit]
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
ExecStart=/bin/bash /mnt/test
StandardOutput=tty
U
exec switch_root /new /lib/systemd/systemd --unit=test.service
E
chmod +x initrd/init
(cd initrd && find . | busybox cpio -o -H newc) >initrd.cpio

share=security_model=none,readonly=on,multidevs=remap
timeout 900 qemu-system-x86_64 -m 1536 -nographic -no-reboot -nic none -cpu max \
    -kernel boot/vmlinuz-* -initrd initrd.cpio -append "console=ttyS0 quiet panic=-1 ${3:-}" \
    -virtfs "local,path=/,mount_tag=root,$share" -virtfs "local,path=$folder,mount_tag=folder,$share" </dev/null
