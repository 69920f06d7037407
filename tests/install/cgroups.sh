#!/bin/bash
# Runs as root in a virtual machine that has systemd, with cgroups v2 or v1. /mnt/covey is the program.
set -eux
export HOME=/root COVEY_PROFILE=/var/lib/master/admin.toml PATH=/mnt:$PATH
top=/sys/fs/cgroup

mkdir /etc/systemd/system/covey-tasks.service.d
printf '[Service]\nMemoryMax=1G\n' >/etc/systemd/system/covey-tasks.service.d/total.conf
systemd-run /mnt/covey master --data /var/lib/master
until covey status; do sleep 0.5; done
covey service install --join 127.0.0.1 --name vm --token "$(covey token create)"
until covey ping -w vm; do sleep 0.5; done

# Starts a task that writes its pid to /run/NAME, and lasts until there is a /run/go.
hold() {
    covey exec -w vm --detach "${@:2}" "echo \$\$ >/run/$1; until [ -e /run/go ]; do sleep 0.5; done"
}
# Prints the folder of the cgroup in which a task is for a controller.
cgroup_of() {
    until [ -s "/run/$1" ]; do sleep 0.2; done
    local places
    places=/proc/$(cat "/run/$1")/cgroup
    if [ -e $top/cgroup.controllers ]; then
        echo "$top$(cut -d: -f3 "$places")"
    else
        echo "$top/$2$(grep ":$2[,:]" "$places" | cut -d: -f3)"
    fi
}
# Checks the first word of a cgroup's setting, whose file has one name in v2 and another in v1.
check() {
    [ "$(cat "$1/$2" "$1/$3" 2>/dev/null | cut -d' ' -f1)" = "$4" ]
}
check_limits() {
    check "$(cgroup_of half cpu)" cpu.max cpu.cfs_quota_us 50000
    check "$(cgroup_of both cpu)" cpu.max cpu.cfs_quota_us 25000
    check "$(cgroup_of both memory)" memory.max memory.limit_in_bytes $((64 << 20))
    check "$(cgroup_of both memory)/.." memory.max memory.limit_in_bytes $((1 << 30))
    local unit
    unit=$(dirname "$(cgroup_of batch cpu)")
    [ "${unit/\/cpu\//\/}" = $top/covey-batch.service ]
    # A weight of 1 in 100 is 10 shares in 1,024.
    check "$unit" cpu.weight none 1 || check "$unit" none cpu.shares 10
}

# The first two race to start their unit.
hold half --cpus 0.5 >/run/jobs &
hold both --cpus 0.25 --memory 64MiB >/run/job
wait
cat /run/job >>/run/jobs
hold batch --priority batch >>/run/jobs
check_limits

# Each of these makes systemd work out anew which controllers its cgroups need.
systemd-run --unit other --property CPUWeight=50 sleep 1000
systemctl stop other
systemctl daemon-reload
systemctl daemon-reexec
check_limits

systemctl restart covey-agent
until covey ping -w vm; do sleep 0.5; done
check_limits

# Neither a restart of the tasks' unit nor the end of its own process reaches them.
if systemctl restart covey-tasks; then false; fi
kill "$(cat $top/{,systemd/}system.slice/covey-tasks.service/keeper/cgroup.procs 2>/dev/null)"
systemctl daemon-reload
systemctl is-active covey-tasks
check_limits

touch /run/go
while read -r job; do covey job watch "$job"; done </run/jobs

# With no process left the unit goes, and the next task starts it again.
while systemctl is-active covey-tasks; do sleep 0.2; done
covey exec -w vm --memory 32MiB 'head -c 200000000 /dev/zero | tail >/dev/null; true' 2>&1 |
    grep 'out of memory'

# A workload's task has its share and its limit, and outlives the agent's unit.
cat >/run/service.toml <<'END'
name = "service"
hosts = "vm"
update = { healthy_for = "0s", within = "1m" }
task.main = { command = 'exec sleep 1001', cpus = 0.5, memory = "64MiB", processes = 20 }
END
# What the host offers must not depend on how busy it is.
mkdir -p /etc/systemd/system/covey-agent.service.d
printf '[Service]\nEnvironment=COVEY_RESOURCE=cpus=1,memory=1GB COVEY_RECLAIM_AFTER=1s\n' >/etc/systemd/system/covey-agent.service.d/room.conf
systemctl daemon-reload
systemctl restart covey-agent
covey deploy /run/service.toml
until pid=$(pgrep -fx 'sleep 1001'); do sleep 0.2; done
echo "$pid" >/run/service
systemctl restart covey-agent
until covey ping -w vm; do sleep 0.5; done
kill -0 "$pid"
check "$(cgroup_of service memory)" memory.max memory.limit_in_bytes $((64 << 20))
check "$(cgroup_of service cpu)" cpu.weight none 50 || check "$(cgroup_of service cpu)" none cpu.shares 512
check "$(cgroup_of service pids)" pids.max none 20
[ "$(readlink "/proc/$pid/ns/pid")" != "$(readlink /proc/1/ns/pid)" ]
grep 'Seccomp:.2' "/proc/$pid/status"

# A batch borrows the CPU that the service has reserved and does not use, in a cgroup that yields to all else.
covey batch -a --name borrower --cpus 0.8 --detach -- 'exec sleep 1003'
until pgrep -fx 'sleep 1003' >/run/borrower; do sleep 0.2; done
check "$(cgroup_of borrower cpu)/.." cpu.idle none 1
systemctl daemon-reload
check "$(cgroup_of borrower cpu)/.." cpu.idle none 1
covey workload stop borrower
covey workload stop service

# A task that outgrows its own limit has failed, and has not been evicted.
covey batch -a --memory 32MiB --retries 0 -- 'head -c 200000000 /dev/zero | tail' 2>&1 | grep 'out of memory'

echo 'all checks passed'
