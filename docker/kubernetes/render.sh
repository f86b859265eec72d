#!/bin/sh
# Writes the manifests that Kustomize uses from the chart, which is their source. Needs helm.
set -eu
cd "$(dirname "$0")"

render() {
  template=$(basename "$1")
  file=$1
  shift
  text=$(helm template ../chart --show-only "templates/$template" "$@" \
    --set experimentConfigMap=experiment --set secrets.create=false --set image.tag=)
  echo "# Written by render.sh. Edit docker/chart/templates/$template instead." >"$file"
  # The overlays patch the Job by name, so it loses the hash with which Helm replaces it.
  echo "$text" | sed -E -e '/^(# Source:|$)/d' -e 's/learner-[0-9a-f]{8}/learner/' >>"$file"
}
for name in replay actor learner network-policy; do
  render "base/$name.yaml"
done
render components/autoscaler/autoscaler.yaml --set actor.autoscaler.enabled=true
