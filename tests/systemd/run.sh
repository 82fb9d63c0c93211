#!/bin/dash
# Follows docs/production.md on a bare host with real systemd. `cargo xtask test --systemd` runs it in a guest.
set -eu
if [ ! -e /tests/boot ]; then
    echo "This installs a service, so it only runs in the guest of \`cargo xtask test --systemd\`." >&2
    exit 2
fi
trap '[ $? = 0 ] || { echo FAILED; cat /tmp/out; journalctl --no-pager --unit tenuo-agent --lines 25 --output cat; tenuo-agent status; }' EXIT
cd /root

step() { echo "[$(cut -d' ' -f1 /proc/uptime)] $*"; }
# Runs a command, and fails unless its output has a line that matches.
says() {
    pattern=$1
    shift
    "$@" >/tmp/out 2>&1 || true
    grep -q -E -e "$pattern" /tmp/out
}
eventually() {
    deadline=$(($(date +%s) + 90))
    until "$@"; do
        [ "$(date +%s)" -lt "$deadline" ]
        sleep 1
    done
}
show() { systemctl show --value --property "$1" tenuo-agent; }
started_times() { [ "$(journalctl --unit tenuo-agent | grep -c 'the agent is ready')" = "$1" ]; }
files() { find /etc /usr/local /var/lib -type f ! -path "/var/lib/systemd/*" -exec md5sum {} + | sort; }
sudo() { SUDO_USER=ann "$@"; }
# Runs the commands under a heading of the manual.
follow() {
    awk -v heading="## $1" '/^## /{ here = $0 == heading } /^```/{ code = $0 == "```sh"; next } here && code' \
        /tests/production.md >/tmp/commands
    test -s /tmp/commands
    # shellcheck source=/dev/null
    . /tmp/commands
}

step "a dry run changes nothing"
mkdir -p /home/ann/.cargo/bin
mv /tests/tenuo-agent /home/ann/.cargo/bin
PATH=$PATH:/home/ann/.cargo/bin
files >/tmp/before
says 'systemctl restart' tenuo-agent bootstrap --dry-run
files | cmp /tmp/before -

step "bootstrap"
follow Install
hash -r
says 'running.*enforcing' tenuo-agent status
says '^ready' wget -qO- http://127.0.0.1:9090/ready
agent=$(show MainPID)
says '^Uid:.60707' cat "/proc/$(cut -d' ' -f1 /proc/"$agent"/task/*/children | grep . | head -1)/status"
grep -E 'CapEff|NoNewPrivs|Seccomp:' "/proc/$agent/status"
systemd-analyze security tenuo-agent | tail -1

step "a second run changes nothing"
says 'Nothing needs to change' tenuo-agent bootstrap
[ "$(show MainPID)" = "$agent" ]

step "a call goes through the service, by the printed name, with TLS and the gateway's key"
ip address add 10.77.0.10/32 dev lo
echo secret >token
tenuo-agent demo mcp-server 10.77.0.10:8931 token >served &
tenuo-agent policy add --policy /etc/tenuo-agent/trust/policy.json --sign-with /etc/tenuo-agent/keys/policy.key \
    --sandbox-id veth --trusted-root /etc/tenuo-agent/keys/issuer.pub --mcp http://10.77.0.10:8931/mcp --tools read_logs
cp /tests/probe /usr/local/bin
# This guest has no merged /usr.
sed -i 's|/lib,|/lib, /lib64,|' /tests/sandbox.yaml
tenuo-agent exec --sandbox-id veth --policy /tests/sandbox.yaml --credential operations:TOKEN=token \
    --allow-http-credential operations \
    --middleware tenuo/authorization=https://host.openshell.internal:50051 --ca /etc/tenuo-agent/tls/ca.pem \
    --gateway-key /etc/tenuo-agent/gateway/signing.pem --gateway-id openshell -- probe stay &
embedded=$!
eventually says '^veth .*closed +closed' tenuo-agent status
echo '{"read_logs": {}}' | tenuo-agent provision --sandbox veth --issuer-key /etc/tenuo-agent/keys/issuer.key --capabilities -
call() {
    # shellcheck disable=SC2016 # The sandbox's shell has the placeholder.
    tenuo-agent exec --sandbox veth -- sh -c 'tenuo-agent call --mcp-url http://10.77.0.10:8931/mcp \
        --authorization "Bearer $TOKEN" read_logs service=payments "$@"' sh "environment=at-$(date +%s)" "$@"
}
eventually says '^allowed' call
says tenuo_missing_warrant call --unsigned
grep -q '^ran read_logs' served

step "a container of an engine that starts later is fenced, and its policy is read as the gateway's user"
cat >/usr/local/bin/openshell <<'CLI'
#!/bin/sh
read -r uid </home/ann/.config/openshell && [ "$HOME" = /home/ann ] && [ "$(/busybox/id -u)" = "$uid" ] &&
    exec /busybox/cat /tests/answer.json
CLI
cat >/tests/answer.json <<'JSON'
{"id": "box", "policy_source": "sandbox", "policy": {"version": 1,
  "network_middlewares": {"warrants": {"middleware": "tenuo/authorization", "endpoints": {"include": ["10.77.0.10"]}}},
  "network_policies": {"operations": {"binaries": [{"path": "/usr/local/bin/tenuo-agent"}], "endpoints": [
    {"host": "10.77.0.10", "port": 8931, "path": "/mcp", "protocol": "mcp", "enforcement": "enforce",
     "mcp": {"allow_all_known_mcp_methods": true}}]}}}}
JSON
chmod 755 /usr/local/bin/openshell
mkdir /home/ann/.config
echo 1000 >/home/ann/.config/openshell
systemd-run --quiet --unit engine --property Type=notify --property Delegate=yes --property TimeoutStartSec=5min \
    /opt/docker/dockerd --bridge none --iptables=false --storage-driver vfs --exec-opt native.cgroupdriver=cgroupfs
docker() { /opt/docker/docker "$@"; }
tar -c -C /tests probe | docker import - probe >/dev/null
docker run --detach --name box --network none --user 1500 --label openshell.ai/managed-by=openshell \
    --label openshell.ai/sandbox-id=box --label openshell.ai/sandbox-name=box \
    --label openshell.ai/isolation-role=sandbox --security-opt apparmor=unconfined probe /probe stay >/dev/null
tenuo-agent policy add --policy /etc/tenuo-agent/trust/policy.json --sign-with /etc/tenuo-agent/keys/policy.key \
    --sandbox-id box --trusted-root /etc/tenuo-agent/keys/issuer.pub --mcp http://10.77.0.10:8931/mcp --tools read_logs
eventually says '^box .*closed +closed' tenuo-agent status
escape() { docker exec box /probe 'udp 192.0.2.1:53'; }
says EPERM escape
eventually says '/probe.* -> 192.0.2.1:53' tenuo-agent events --sandbox box

follow "Trust a sandbox"

step "a bad configuration is not loaded, and a good one is"
cp /etc/tenuo-agent/config.toml good.toml
echo 'lisen = 1' >>/etc/tenuo-agent/config.toml
if systemctl reload tenuo-agent 2>/dev/null; then exit 1; fi
{ echo 'gate = "strict"' && cat good.toml; } >/etc/tenuo-agent/config.toml
follow "Change the configuration"
eventually started_times 2
[ "$(show MainPID)" = "$agent" ]
eventually says '^allowed' call
kill "$embedded"
wait "$embedded" || true

step "the watchdog replaces an agent that hangs"
kill -STOP "$agent"
eventually started_times 3
says 'Watchdog timeout' journalctl --unit tenuo-agent
eventually says '^box .*closed +closed' tenuo-agent status

step "fences outlive the service"
systemctl stop tenuo-agent
[ "$(show Result)" = success ]
says EPERM escape
says '^box ' tenuo-agent fence list

step "at boot a gateway finds the middleware, as a service of the system or of its user"
for gateway in openshell-gateway user@1000; do
    cat >"/etc/systemd/system/$gateway.service" <<UNIT
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -c '/tests/probe "tcp 127.0.0.1:50051" >/run/$gateway'
UNIT
done
rm -r /lib/systemd/system/user@.service*
systemctl daemon-reload
systemctl --quiet add-wants multi-user.target openshell-gateway user@1000
systemctl start multi-user.target
[ "$(cat /run/openshell-gateway /run/user@1000)" = "$(printf 'ok\nok')" ]

step "uninstalling removes the fences, and keeps keys and receipts"
follow Uninstall
says ENETUNREACH escape
says 'No such file' ls -R /sys/fs/bpf/tenuo-agent
says not-found show LoadState
echo '127.0.0.1 localhost' | cmp - /etc/hosts
[ -s /etc/tenuo-agent/keys/issuer.key ]
tenuo-agent receipts verify
says 'Nothing needs to change' tenuo-agent bootstrap --uninstall
step "all passed"
