# shellcheck shell=bash
# Router advertisements on the public network, from which hosts with IPv6 learn their default route
# and two addresses beside their static one. A lab has a router only once it has such a host.

GATEWAY6=$PUBLIC6:1
# A host that stops listening loses its default route within this many seconds.
ROUTER_LIFETIME=15

# The advertisements go to each host by itself, so that those with IPv4 alone hear none.
router_configuration() {
  local HOST clients=''
  for HOST in "$LAB"/hosts/*; do
    if has_ipv6; then clients+=$(printf 'fe80::ff:fe00:1%02x; ' "$(<"$HOST/number")"); fi
  done
  cat <<RADVD
interface public {
  AdvSendAdvert on;
  MinRtrAdvInterval 3;
  MaxRtrAdvInterval 4;
  AdvDefaultLifetime $ROUTER_LIFETIME;
  prefix $PUBLIC6:/64 { AdvOnLink on; AdvAutonomous on; };
  clients { $clients};
};
RADVD
}

# Starts the router anew, for the hosts that the lab has now.
router_update() {
  local router
  router_configuration >"$LAB/router.conf"
  # It is killed and not asked to stop, since it would then withdraw the hosts' routes.
  router=$LAB/router.pid
  process_kill "$router"
  rm -f "$router" "$LAB/radvd.pid"
  # The interface's own setting forwards nothing. Without it the operator would tell its neighbours
  # that it is no router, and they would drop their routes through it.
  as_operator sh -c 'cd /proc/sys/net/ipv6/conf && echo 0 >all/forwarding && echo 1 >public/forwarding && echo 0 >public/accept_dad'
  as_operator ip address replace "$GATEWAY6/64" dev public nodad
  # shellcheck disable=SC2016 # The inner shell expands them.
  as_operator setsid --fork bash -c 'source "$1" && process_record $$ >"$2" && cd / && exec "${@:3}"' \
    router "$HERE/sh/process.sh" "$router" \
    radvd --nodaemon --logmethod stderr --config "$LAB/router.conf" --pidfile "$LAB/radvd.pid" \
    </dev/null &>"$LAB/router.log" 6>&-
  await 20 process_alive "$router" || die "no router: $(<"$LAB/router.log")"
}

# Runs in a booting host's new namespace, before it has interfaces. It prefers a temporary address
# as its source, as Ubuntu does. `accept_ra` is the kernel's default, which forwarding overrules.
listen_to_router() {
  local conf=/proc/sys/net/ipv6/conf
  echo 0 >"$conf/all/forwarding"
  echo 0 >"$conf/default/disable_ipv6"
  echo 1 >"$conf/default/accept_ra"
  echo 2 >"$conf/default/use_tempaddr"
  echo 0 >"$conf/default/router_solicitation_delay"
}

has_advertised_route() { [[ $(ip -6 route show default proto ra) ]]; }
