#!/bin/dash
# The first process of a test guest: runs /tests/run, and writes its status to the second serial port.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/busybox

/bin/busybox mkdir -p /busybox /dev /proc /run /sys /tmp
/bin/busybox --install -s /busybox
chmod 755 /
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t tmpfs tmp /tmp
find /modules -name '*.xz' -exec unxz {} +
for module in /modules/*; do
    insmod "$module"
done

uname -sr
if [ -e /tests/boot ]; then
    exec dash /tests/boot
fi
dash /tests/run </dev/null
echo "$?" >/dev/ttyS1
poweroff -f
