#!/bin/sh
# Makes the tokens and the servers' certificates, for compose and Kubernetes alike. Needs openssl.
# Its arguments are any other host names by which outside simulators will call.
set -eu
cd "$(dirname "$0")"
if [ -e inputs/secrets ]; then
  echo "docker/inputs/secrets exists. Remove it to make new ones." >&2
  exit 2
fi
umask 077
new=$(mktemp -d)
trap 'rm -rf "$new"' EXIT

certificate() {
  name=$1
  shift
  openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj "/CN=headrace-$name" \
    -keyout "$new/$name.key" -out "$new/$name.pem" "$@" 2>"$new/log" ||
    { cat "$new/log" >&2; exit 1; }
}
certificate ca
certificate server -CA "$new/ca.pem" -CAkey "$new/ca.key" \
  -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:replay,DNS:replay-2,DNS:inference
hosts=DNS:actor,DNS:serve,DNS:localhost,IP:127.0.0.1
for host in "$@"; do hosts=$hosts,DNS:$host; done
certificate simulators -CA "$new/ca.pem" -CAkey "$new/ca.key" \
  -addext basicConstraints=CA:FALSE -addext "subjectAltName=$hosts"
for name in HEADRACE_TOKEN HEADRACE_ACTOR_TOKEN HEADRACE_SIMULATOR_TOKEN; do
  echo "$name=$(openssl rand -hex 24)"
done >"$new/tokens.env"

# Containers read these as another user; the folder keeps this machine's other users out.
chmod 644 "$new/ca.pem" "$new"/server.* "$new"/simulators.*
mkdir inputs/secrets
mv "$new/ca.pem" "$new"/server.* "$new"/simulators.* "$new/tokens.env" inputs/secrets
# Compose reads .env by itself. Its other lines stay.
{ grep -sEv '^HEADRACE_(ACTOR_|SIMULATOR_)?TOKEN=' .env || true; cat inputs/secrets/tokens.env; } >"$new/.env"
mv "$new/.env" .env
echo "Wrote docker/inputs/secrets, and the tokens to docker/.env."
