#!/usr/bin/env bash
# Runs the example mutual_tls between two new network namespaces, and restarts its server half way.
# It needs openssl and iproute2, and no root.
#
#   cargo build --example mutual_tls && examples/mutual_tls.sh target/debug/examples/mutual_tls
set -euo pipefail
program=$(realpath "${1:?name the built example}")
# Whatever it starts ends with these namespaces.
[[ $$ == 1 ]] || exec unshare --map-root-user --net --pid --kill-child --mount-proc bash "$0" "$program"
PATH=$PATH:/usr/sbin:/sbin
mount -t tmpfs none /run
cd /run

certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 \
        -subj "/CN=$1" -keyout "$1.key" -out "$1.pem" "${@:2}" 2>/dev/null
}
certify ca
for name in server alice mallory; do
    certify $name -CA ca.pem -CAkey ca.key -addext "subjectAltName=DNS:$name" -addext basicConstraints=CA:FALSE
done

ip netns add far
ip link add near type veth peer name far netns far
ip address add 192.0.2.1/24 dev near && ip link set near up
ip -n far address add 192.0.2.2/24 dev far && ip -n far link set far up

serve() { exec ip netns exec far "$program" serve auto://0.0.0.0:7471 server; }
serve &
server=$!
"$program" count auto://192.0.2.2:7471 mallory 2>&1 && exit 1
"$program" count auto://192.0.2.2:7471 alice | while read -r line; do
    echo "$line"
    case $line in
    "REQUEST 5") kill $server ;;
    "lost the server") serve >/dev/null & ;;
    esac
done
