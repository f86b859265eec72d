#!/bin/sh
# Makes two tokens and a certificate for the servers, for compose and Kubernetes alike. Needs openssl.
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
for name in HEADRACE_TOKEN HEADRACE_ACTOR_TOKEN; do
  echo "$name=$(openssl rand -hex 24)"
done >"$new/tokens.env"

# Containers read these as another user; the folder keeps this machine's other users out.
chmod 644 "$new/ca.pem" "$new/server.pem" "$new/server.key"
mkdir inputs/secrets
mv "$new/ca.pem" "$new/server.pem" "$new/server.key" "$new/tokens.env" inputs/secrets
# Compose reads .env by itself. Its other lines stay.
{ grep -sEv '^HEADRACE_(ACTOR_)?TOKEN=' .env || true; cat inputs/secrets/tokens.env; } >"$new/.env"
mv "$new/.env" .env
echo "Wrote docker/inputs/secrets, and the tokens to docker/.env."
