#!/usr/bin/env bash
# Sets up the fleet that the manual speaks of, and runs a page's commands there. It changes the machine
# that it runs on, so only manual.rs runs it, on one that is thrown away.
set -euo pipefail
[ "$(hostname)" = laptop ] && [ "$0" = /mnt/manual.sh ] || exit 2
cd /mnt
export COVEY_PROFILE=/mnt/master1/admin.toml no_proxy='*'
real=/mnt/covey

until_it() { until "$@" >/dev/null 2>&1; do sleep 0.05; done; }

# Each daemon is a machine of its own, as far as its address and these folders go.
daemon() {
    local name=$1
    shift
    mkdir -p "$name" /var/lib/covey-master
    # shellcheck disable=SC2016 # The inner shell expands them.
    unshare --mount sh -ec 'mount --bind "$0" /var/lib/covey-master
        for it in /srv /backup /etc/app; do mount -t tmpfs -o mode=1777 tmpfs $it; done
        mkdir /srv/pgdata; echo 17 >/srv/pgdata/PG_VERSION
        cp -r /mnt/backup/. /backup; exec "$@"' "$name" "$@" 2>"$name.log" &
    echo $! >"$name.pid"
}

master() {
    local name=$1 ip=127.0.1.$2
    shift 2
    : >"$name.log"
    daemon "$name" "$@" --name "$name" --listen "$ip:7440" --api "$ip:7441"
    until_it sh -c "grep 'agents join at' $name.log || ! kill -0 $!"
    kill -0 $! || { cat "$name.log" >&2; return 1; }
}

stop() {
    for name; do
        kill "$(cat "$name.pid")"
        wait "$(cat "$name.pid")"
    done
}

# What a reader does besides the commands: they go to another machine, stop a master, type a password, or wait.
covey() {
    case "$*" in
        master*--standby) master standby 3 "$real" "$@" ;;
        master*--promote) stop master1 standby && master standby 3 "$real" "$@" ;;
        master*--restore*) stop standby && master restored 1 "$real" "$@" ;;
        master*) master master2 2 "$real" "$@" ;;
        *--ask-password*) echo secret | script -qec "$real $*" /dev/null ;;
        'ca retire' | 'topology route'*) until_it "$real" "$@" ;;
        *) "$real" "$@" ;;
    esac
}
vault() { echo key; }

echo '127.0.1.1 master1' >>/etc/hosts
for user in deploy postgres; do id $user >/dev/null 2>&1 || useradd -m $user; done
mkdir -p /srv /backup /backups /etc/app /var/log/game backup conf site bin
for file in app.tar app.log dump db.txt conf/a site/index.html backup/sun.tar /var/log/app.log /var/log/game/gamesvr1.log ~/.pgpassword; do
    echo 'two words' >"$file"
done
printf '%s\n' web1 web2 >hosts.txt
echo 'print("checked")' >check.py
for program in systemctl upgrade backup migrate deploy; do printf '#!/bin/sh\n' >bin/$program; done
chmod +x bin/* && cp bin/systemctl /usr/local/bin
cp first.toml zones.toml

master master1 1 "$real" master --data /var/lib/covey-master --advertise master1
COVEY_TOKEN=$(covey token create --uses 20)
number=0
for host in web{1..3} db{1,2} lb1 build1 files1 config1 game1 sz-relay1 sz-web7; do
    mkdir -p "work/$host" && cp bin/* app.log "work/$host"
    daemon "$host" "$real" agent --data "$host" --name "$host" --workdir "work/$host" \
        --resource cpus=4 --join master1 --token "$COVEY_TOKEN" --listen "127.0.2.$((++number)):7442"
done
unset COVEY_TOKEN
until_it covey ping -w 'web[1-3],db[1-2],lb1,build1,files1,config1,game1,sz-relay1,sz-web7'
for group in web db game; do covey group set $group "$group*"; done
cp master1/ca.pem .

set -x
# shellcheck source=/dev/null
. ./commands </dev/null
