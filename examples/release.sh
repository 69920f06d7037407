#!/bin/sh
# A release with curl alone: uploads a package, pushes it, and installs it in waves.
# API=https://master1:7441 TOKEN=… CURL_CA_BUNDLE=ca.pem examples/release.sh app.tar @web
set -eu
package=$1 hosts=$2
case $hosts in *[\"\\]*) echo "$hosts is not a set of hosts" >&2; exit 2 ;; esac

# The token goes in by stdin, where no process listing shows it.
api() { path=$1; shift; echo "oauth2-bearer = $TOKEN" | curl -K - -sSN --fail-with-body "$API/v1/$path" "$@"; }

# Submits a job, shows its events, and fails unless every host is ok.
job() {
    answer=$(api jobs --json "$1") || { echo "$answer" >&2; return 2; }
    id=${answer#*\"id\":\"} && id=${id%%\"*}
    api "jobs/$id/events"
    case $(api "jobs/$id") in *'"ok":true'*) ;; *) return 1 ;; esac
}

folder=$(mktemp -u release-XXXXXXXXXX)
api "files/$folder/app.tar" -T "$package" && echo || exit 2
trap 'api "files/$folder" -X DELETE -o /dev/null' EXIT
job "{\"kind\":\"push\",\"hosts\":\"$hosts\",\"on_master\":true,\"source\":\"$folder/app.tar\",\"dest\":\"app/\"}"
job "{\"kind\":\"exec\",\"hosts\":\"$hosts\",\"batch\":[1,\"25%\"],\"cwd\":\"app\",\"command\":\"tar xf app.tar && ./install\"}"
