{{/*
These templates read what the cluster already has. Kubernetes refuses to change some fields, and Helm
learns of that only when it has changed other objects. So the chart keeps such a field, or fails while
it renders.
*/}}

{{/* Takes (list $ API_VERSION KIND NAME), and gives JSON. Under `helm template` nothing is found. */}}
{{- define "headrace.live" -}}
{{- $found := lookup (index . 1) (index . 2) (first .).Release.Namespace (last .) }}
{{- if dig "metadata" "deletionTimestamp" "" $found }}{}{{ else }}{{ toJson $found }}{{ end }}
{{- end }}

{{- define "headrace.bytes" -}}
{{- $unit := regexFind "[kKMGTP]i?$" . }}
{{- $bytes := trimSuffix $unit . | float64 }}
{{- range until (get (dict "" 0 "K" 1 "M" 2 "G" 3 "T" 4 "P" 5) (trunc 1 $unit | upper)) }}
{{- $bytes = mulf $bytes (ternary 1024 1000 (hasSuffix "i" $unit)) }}
{{- end }}
{{- int64 $bytes }}
{{- end }}

{{/*
Takes (list $ KIND NAME IS_MADE SETTING), for an object that the pods need and that either the chart
or the user makes. SETTING is what leaves it to the user.
*/}}
{{- define "headrace.checkMaker" -}}
{{- $ := first . }}{{ $kind := index . 1 }}{{ $name := index . 2 }}
{{- $isMade := index . 3 }}{{ $setting := last . }}
{{- with include "headrace.live" (list $ "v1" $kind $name) | fromJson }}
{{- $isOurs := eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" .) $.Release.Name }}
{{- $isKept := eq (dig "metadata" "annotations" "helm.sh/resource-policy" "" .) "keep" }}
{{- $kubectl := print "kubectl -n " $.Release.Namespace }}
{{- $keep := printf "%s annotate %s %s helm.sh/resource-policy=keep" $kubectl (lower $kind) $name }}
{{- if and $isMade (not $isOurs) }}
{{- fail (printf "The %s %s exists, and this release did not make it. To have the chart make one, first run `%s delete %s %s`. To use it as it is, run `%s` and set %s." $kind $name $kubectl (lower $kind) $name $keep $setting) }}
{{- else if and (not $isMade) $isOurs (not $isKept) }}
{{- fail (printf "With %s, Helm would delete the %s %s that it made, which the pods need. First run `%s`." $setting $kind $name $keep) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The spec of the claim `runs`. Only its size can change, and only upwards. */}}
{{- define "headrace.runsClaim" -}}
{{- $wanted := .Values.run.volume }}{{ $class := $wanted.storageClass }}
{{- /* Only rank 0 uses the volume, but the pods of a Job all mount the same ones. */}}
{{- $mode := $wanted.accessMode | default (ternary "ReadWriteMany" "ReadWriteOnce" (gt (int .Values.learner.nodes) 1)) }}
{{- with include "headrace.live" (list . "v1" "PersistentVolumeClaim" "runs") | fromJson }}
{{- $anew := "To leave this volume as it is and do without it, set run.out to a URL. To replace it, copy its checkpoints out, uninstall, and delete the claim `runs`." }}

{{- $has := first .spec.accessModes }}
{{- if and $wanted.accessMode (ne $mode $has) }}
{{- fail (printf "run.volume.accessMode is %s, but the volume `runs` is %s, which cannot change. Set it to %s. %s" $mode $has $has $anew) }}
{{- else if and (eq $mode "ReadWriteMany") (ne $mode $has) }}
{{- fail (printf "With learner.nodes at %v, the volume `runs` must be ReadWriteMany, but it is %s, which cannot change. If every learner pod can run on one machine, set run.volume.accessMode=%s. %s" $.Values.learner.nodes $has $has $anew) }}
{{- end }}
{{- $mode = $has }}

{{- /* A class that the cluster filled in stays out of the manifest, or a rollback would remove it. */}}
{{- $actual := .spec.storageClassName | default "" }}
{{- $isNamed := false }}
{{- range .metadata.managedFields }}
{{- if and (hasPrefix "helm" .manager) (contains "f:storageClassName" (toJson .fieldsV1)) }}
{{- $isNamed = true }}
{{- end }}
{{- end }}
{{- if and (or $class $isNamed) (ne $class $actual) }}
{{- fail (printf "run.volume.storageClass is %q, but the volume `runs` has %q, which cannot change. Set it to that. %s" $class $actual $anew) }}
{{- end }}
{{- if not $isNamed }}{{ $class = "" }}{{ end }}

{{- $size := .spec.resources.requests.storage }}
{{- $growth := sub (include "headrace.bytes" $wanted.size) (include "headrace.bytes" $size) }}
{{- $why := "" }}
{{- if lt $growth 0 }}{{ $why = "a volume cannot shrink" }}
{{- else if eq $growth 0 }}
{{- else if ne (dig "status" "phase" "" .) "Bound" }}{{ $why = "it cannot grow until it is bound" }}
{{- else if not (and $actual (include "headrace.live" (list $ "storage.k8s.io/v1" "StorageClass" $actual) | fromJson).allowVolumeExpansion) }}
{{- $why = printf "its storage class %q does not have allowVolumeExpansion" $actual }}
{{- end }}
{{- if $why }}
{{- fail (printf "run.volume.size is %s, but the volume `runs` has %s, and %s. Set it to %s. %s" $wanted.size $size $why $size $anew) }}
{{- end }}
{{- end -}}
accessModes: [{{ $mode }}]
{{- with $class }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ $wanted.size }} }
{{- end }}

{{/*
The spec of a shard's claim. A StatefulSet's template for it cannot change, and another StatefulSet
would lose the snapshots. So it stays as it is, and headrace.snapshotsNote says so.
*/}}
{{- define "headrace.snapshotsClaim" -}}
{{- $wanted := .Values.replay.snapshots }}{{ $class := $wanted.storageClass }}{{ $size := $wanted.size }}
{{- $first := include "headrace.live" (list . "v1" "PersistentVolumeClaim" "snapshots-replay-0") | fromJson }}
{{- $actual := ternary (dig "spec" "storageClassName" "" $first) $class (not (empty $first)) }}
{{- $isNamed := false }}
{{- with (include "headrace.live" (list . "apps/v1" "StatefulSet" "replay") | fromJson).spec }}
{{- $has := (first .volumeClaimTemplates).spec }}
{{- $size = $has.resources.requests.storage }}
{{- $class = $has.storageClassName | default "" }}
{{- $isNamed = ne $class "" }}
{{- if or $isNamed (not $first) }}{{ $actual = $class }}{{ end }}
{{- end }}
{{- if and (or $wanted.storageClass $isNamed) (ne $wanted.storageClass $actual) }}
{{- fail (printf "replay.snapshots.storageClass is %q, but the shards' volumes have %q, which cannot change. Set it to that. For new volumes, which loses the snapshots, first run `kubectl -n %s delete statefulset replay --cascade=foreground`." $wanted.storageClass $actual .Release.Namespace) }}
{{- end -}}
accessModes: [ReadWriteOnce]
{{- with $class }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ $size }} }
{{- end }}

{{- define "headrace.snapshotsNote" -}}
{{- $wanted := .Values.replay.snapshots.size }}{{ $bytes := include "headrace.bytes" $wanted | int64 }}
{{- $kubectl := print "kubectl -n " .Release.Namespace }}{{ $lines := list }}
{{- range until (int .Values.replay.shards) }}
{{- $name := printf "snapshots-replay-%d" . }}
{{- with (include "headrace.live" (list $ "v1" "PersistentVolumeClaim" $name) | fromJson).spec }}
{{- $size := .resources.requests.storage }}{{ $has := include "headrace.bytes" $size | int64 }}
{{- if lt $has $bytes }}
{{- $patch := dict "spec" (dict "resources" (dict "requests" (dict "storage" $wanted))) | toJson }}
{{- $lines = append $lines (printf "%s still has %s. If its storage class lets it grow:\n    %s patch pvc %s -p '%s'" $name $size $kubectl $name $patch) }}
{{- else if gt $has $bytes }}
{{- $lines = append $lines (printf "%s still has %s, and a volume cannot shrink." $name $size) }}
{{- end }}
{{- end }}
{{- end }}
{{- $template := (include "headrace.snapshotsClaim" . | fromYaml).resources.requests.storage | toString }}
{{- if ne (include "headrace.bytes" $template | int64) $bytes }}
{{- $lines = append $lines (printf "A new shard would still get %s. To change that and keep the snapshots, upgrade again after:\n    %s delete statefulset replay --cascade=orphan" $template $kubectl) }}
{{- end }}
{{- if $lines -}}
WARNING: replay.snapshots.size={{ $wanted }} has not taken effect. Helm cannot resize a StatefulSet's volumes.
{{- range $lines }}
- {{ . }}
{{- end }}
Deleting the StatefulSet without --cascade=orphan, and upgrading again, gives every shard a new volume
of {{ $wanted }}, and loses the snapshots.
{{- end }}
{{- end }}

{{/*
Helm deletes only what its last successful upgrade made. The Job of a failed one would stay, and keep
the new learner out of the run. Helm's record of each revision is a Secret.
*/}}
{{- define "headrace.checkStrayJobs" -}}
{{- $last := sub .Release.Revision 1 }}
{{- $record := include "headrace.live" (list . "v1" "Secret" (printf "sh.helm.release.v1.%s.v%d" .Release.Name $last)) | fromJson }}
{{- if and (gt $last 1) (eq (dig "metadata" "labels" "status" "" $record) "failed") }}
{{- $others := list }}{{ $wanted := include "headrace.job" . }}
{{- range get (include "headrace.live" (list . "batch/v1" "Job" "") | fromJson) "items" | default list }}
{{- $isOurs := eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" .) $.Release.Name }}
{{- if and $isOurs (ne .metadata.name $wanted) }}{{ $others = append $others .metadata.name }}{{ end }}
{{- end }}
{{- with $others }}
{{- fail (printf "The last upgrade failed, so Helm may leave its learner running beside the new one. First run `kubectl -n %s delete job %s --cascade=foreground`; the run resumes." $.Release.Namespace (join " " .)) }}
{{- end }}
{{- end }}
{{- end }}
