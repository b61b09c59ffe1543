# shellcheck shell=bash
# A lab's two networks: bridges in the operator's namespace, which has no link to the machine's.
# The operator has an address on the public one only. It is the hosts' gateway and forwards nothing.

# All ranges are reserved for documentation. Labs cannot see each other, so all use the same.
PUBLIC=203.0.113
PRIVATE=198.51.100
GATEWAY=$PUBLIC.1
PUBLIC6=2001:db8:113:
PRIVATE6=2001:db8:100:

# A host's file `families` holds `dual` or `ipv6`. Without it, the host has IPv4 alone.
has_ipv6() { [[ -e $HOST/families ]]; }
has_ipv4() { ! has_ipv6 || [[ $(<"$HOST/families") == dual ]]; }

# address_on public|private ipv4|ipv6
address_on() {
  local number
  number=$(<"$HOST/number")
  case $1:$2 in
    public:ipv4) echo "$PUBLIC.$number" ;;
    private:ipv4) echo "$PRIVATE.$number" ;;
    public:ipv6) echo "$PUBLIC6:$number" ;;
    private:ipv6) echo "$PRIVATE6:$number" ;;
  esac
}

# SSH goes over IPv6 wherever a host has it.
ssh_family() { if has_ipv6; then echo ipv6; else echo ipv4; fi; }

public_address() { address_on public "$(ssh_family)"; }

# The namespace lasts as long as a process that sleeps in it, so the machine gets no mount.
network_create() {
  # shellcheck disable=SC2016 # The inner shell expands them.
  setsid --fork unshare --net bash -c 'source "$1" && process_record $$ >"$2" && cd / && exec sleep infinity' \
    holder "$HERE/sh/process.sh" "$LAB/network.pid" </dev/null &>"$LAB/network.log" 8>&-
  await 20 process_alive "$LAB/network.pid" || die "no network namespace: $(<"$LAB/network.log")"
  as_operator sh -c 'echo 0 >/proc/sys/net/ipv4/ip_forward'
  as_operator ip -batch - <<IP
link set lo up
link add public address 02:00:00:00:00:01 up type bridge
link add private up type bridge
address add $GATEWAY/24 dev public
IP
}

network_id() { process_id "$LAB/network.pid" || die "${LAB##*/} has lost its network: destroy it"; }

operator_exec() {
  local holder
  holder=$(network_id)
  exec nsenter --target "$holder" --net "$@"
}

as_operator() { (operator_exec "$@"); }

# plug NETWORK INTERFACE: cables the current namespace to a bridge. The MAC address is the
# same at every boot, as a real card's is, so that neighbours' caches stay right.
plug() {
  local number port mac holder
  number=$(<"$HOST/number") holder=$(network_id)
  port=$1-$number
  printf -v mac '02:00:00:00:%02x:%02x' "$((${2#eth} + 1))" "$number"
  ip link add "$2" address "$mac" type veth peer name "$port" netns "/proc/$holder/ns/net"
  as_operator ip link set "$port" master "$1" up
  if has_ipv4; then ip address add "$(address_on "$1" ipv4)/24" dev "$2"; fi
  if has_ipv6; then ip address add "$(address_on "$1" ipv6)/64" dev "$2" nodad; fi
  ip link set "$2" up
}

# Runs in a booting host's new namespace.
network_join() {
  # A new namespace inherits the machine's value. A bare host does not forward.
  echo 0 >/proc/sys/net/ipv4/ip_forward
  ip link set lo up
  if has_ipv6; then listen_to_router; fi
  plug public eth0
  if has_ipv4; then ip route add default via "$GATEWAY"; fi
  if [[ -e $HOST/private ]]; then
    plug private eth1
    # Such hosts cannot reach each other in public, so cluster traffic that strays there fails.
    as_operator ip link set "public-$(<"$HOST/number")" type bridge_slave isolated on
  fi
  # A real host's services also wait until its network is up.
  if has_ipv6; then await 60 has_advertised_route || die "no router advertisement: $(<"$LAB/router.log")"; fi
}

# The kernel frees a dead namespace in its own time, and the next boot needs the ports' names.
network_leave() {
  local network
  for network in public private; do
    as_operator ip link delete "$network-$(<"$HOST/number")" 2>/dev/null || true
  done
}
