#!/bin/dash
# Does what the packages' scripts would have done, and hands the guest to systemd, which runs /tests/run.
set -e

printf 'root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/home/ann:/bin/sh\n' >/etc/passwd
printf 'root:x:0:\nann:x:1000:\n' >/etc/group
echo '127.0.0.1 localhost' >/etc/hosts
: >/etc/machine-id
: >/etc/resolv.conf
mkdir -p /root /home/ann /opt/docker /usr/local/bin /var/tmp
chown 1000:1000 /home/ann
chmod 700 /home/ann
ln -sf /run /var/run
# Debian 12's Docker is too old for OpenShell, so preflight must not find it.
mv /usr/bin/docker /usr/sbin/dockerd /opt/docker

for unit in getty.target systemd-logind.service systemd-firstboot.service systemd-journal-catalog-update.service; do
    ln -s /dev/null "/etc/systemd/system/$unit"
done
cat >/etc/systemd/system/tests.service <<UNIT
[Service]
Environment=PATH=/usr/local/bin:$PATH
ExecStart=/bin/sh -c 'dash /tests/run; echo \$\$? >/dev/ttyS1; poweroff -f'
StandardOutput=tty
UNIT

# Containers and hardened services change their root, which is not possible in the initramfs itself.
umount /tmp /sys/fs/cgroup /sys
mkdir /new
mount --rbind / /new
cd /new
mount --move . /
exec chroot . /lib/systemd/systemd --unit=tests.service --show-status=no
