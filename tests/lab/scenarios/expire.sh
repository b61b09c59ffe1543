# shellcheck shell=bash disable=SC2154
# Runs on a host, with the authorities in /run/authorities. Signs each of $leaves again, to end at the time $end.
# It began long ago, so a kubelet finds it due at once.

scratch=$(mktemp -d -p /run)
base64 -d /run/authorities | tar x -C "$scratch"
cat >"$scratch/config" <<CONFIG
[signer]
database = $scratch/index
new_certs_dir = $scratch
rand_serial = yes
default_md = sha256
copy_extensions = copy
policy = names
[names]
commonName = supplied
organizationName = optional
organizationalUnitName = optional
CONFIG
cd /etc/kubernetes/pki || exit
shopt -s nullglob
for leaf in $leaves; do
  case $leaf in
    *ca.crt) continue ;;
    etcd/* | apiserver-etcd-client.crt) authority=etcd/ca ;;
    front-proxy-*) authority=front-proxy-ca ;;
    *) authority=ca ;;
  esac
  key=${leaf/%.crt/.key}
  : >"$scratch/index"
  openssl x509 -in "$leaf" -x509toreq -key "$key" -copy_extensions copy -out "$scratch/request"
  openssl ca -batch -notext -config "$scratch/config" -name signer -in "$scratch/request" -out "$scratch/new" \
    -cert "$scratch/$authority.crt" -keyfile "$scratch/$authority.key" \
    -startdate "$(date -u -d '1 year ago' +%y%m%d%H%M%SZ)" -enddate "$(date -u -d "@$end" +%y%m%d%H%M%SZ)"
  if [[ $key == "$leaf" ]]; then openssl pkey -in "$key" >>"$scratch/new"; fi
  cat "$scratch/new" >"$leaf"
done
if [[ -e admin.crt ]]; then
  sed -i "/client-certificate-data: >-/{n;s|[^ ].*|$(base64 -w0 admin.crt)|}" ../admin.conf
fi
rm -r "$scratch" /run/authorities
