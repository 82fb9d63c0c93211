#!/bin/sh
# Runs containerd and the kubelet so that they change nothing outside the lab.
# Arguments: the test's cgroups, one in each hierarchy. They become the root of all that the node sees.
set -eu

if [ $# -gt 0 ]; then
    for cgroup; do echo $$ >"$cgroup/cgroup.procs"; done
    exec unshare --cgroup --mount sh "$0"
fi

cgroups=$(awk '$2 ~ "^/sys/fs/cgroup" { print $2, $3, $4 }' /proc/self/mounts)
umount --lazy /sys
mount -t sysfs sysfs /sys
echo "$cgroups" | while read -r dir type options; do
    mkdir -p "$dir"
    mount -t "$type" -o "rw${options#r[ow]}" "$type" "$dir"
done
# A v2 cgroup that hands controllers down may hold no process.
if [ -e /sys/fs/cgroup/cgroup.procs ]; then
    mkdir /sys/fs/cgroup/daemons
    echo $$ >/sys/fs/cgroup/daemons/cgroup.procs
fi

# The kubelet insists on these machine-wide settings, so it is shown plain files that hold them.
for dir in vm kernel; do mount --bind -o ro "/proc/sys/$dir" "/proc/sys/$dir"; done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p .)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

containerd --config containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
ctr --namespace k8s.io images import image.tar
exec kubelet --config kubelet.json --kubeconfig admin.json --hostname-override node --node-ip 192.0.2.1
