#!/bin/sh
# Holds open the PostgreSQL session that a base backup needs, across the steps of postgres.flow.
#
#   start   begins the backup, and prints the session's folder, which the flow calls $session_output
#   stop    ends the backup, and writes backup_label in that folder
#   close   ends the session, and with it the slot that has kept the backup's WAL from being removed
set -eu

# Gives the session one command, and waits until it has run. After an error, psql exits.
ask() {
    rm -f answered
    printf '%s\n\\! touch answered\n' "$1" 1<>commands
    until [ -e answered ]; do
        kill -0 "$(cat pid)" 2>/dev/null || { cat log >&2; exit 1; }
        sleep 0.1
    done
}

close() {
    kill "$(cat pid)" 2>/dev/null || true
    rm -r -- "$PWD"
}

case $1 in
    start)
        if [ -n "$(ls -A "${pgdata:?}/pg_tblspc")" ]; then
            echo "this cluster has tablespaces, which the flow would leave out" >&2
            exit 1
        fi
        served=$(psql -XAtc 'show data_directory')
        if [ "$(realpath "$served")" != "$(realpath "$pgdata")" ]; then
            echo "pgdata is $pgdata, but the server at ${PGHOST:-the default socket} has its data in $served" >&2
            exit 1
        fi
        folder=$(mktemp -d)
        cd "$folder"
        mkfifo commands
        # A FIFO drops what it holds when no one has it open, so it is opened before psql starts.
        exec 3<>commands
        psql -XAtq -v ON_ERROR_STOP=1 <&3 >log 2>&1 &
        echo $! >pid
        trap close EXIT
        trap 'exit 1' TERM
        ask "select pg_create_physical_replication_slot('backup_' || pg_backend_pid(), true, true);"
        ask "select pg_backup_start('covey', true);"
        trap - EXIT
        pwd
        ;;
    stop)
        cd "${session_output:?}"
        ask 'select labelfile from pg_backup_stop(false) \g backup_label'
        ;;
    close)
        cd "${session_output:?}"
        close
        ;;
esac
