# shellcheck shell=bash
# Runs on a host, with the authorities in /run/authorities. Signs each leaf again, to have ended yesterday.

scratch=$(mktemp -d -p /run)
base64 -d /run/authorities | tar x -C "$scratch"
cd /etc/kubernetes/pki || exit
shopt -s nullglob
for leaf in *.crt etcd/*.crt; do
  case $leaf in
    *ca.crt) continue ;;
    etcd/* | apiserver-etcd-client.crt) authority=etcd/ca ;;
    front-proxy-*) authority=front-proxy-ca ;;
    *) authority=ca ;;
  esac
  openssl x509 -in "$leaf" -x509toreq -key "${leaf%.crt}.key" -copy_extensions copy |
    openssl x509 -req -copy_extensions copy -days -1 -out "$scratch/new" \
      -CA "$scratch/$authority.crt" -CAkey "$scratch/$authority.key" -set_serial "$RANDOM"
  cat "$scratch/new" >"$leaf"
done
if [[ -e admin.crt ]]; then
  sed -i "s|client-certificate-data: .*|client-certificate-data: $(base64 -w0 admin.crt)|" ../admin.conf
fi
rm -r "$scratch" /run/authorities
