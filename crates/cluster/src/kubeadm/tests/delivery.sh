# shellcheck shell=sh disable=SC2034
# A node at 1.34.0. The next version has the same bridge and another runc, and the node has lost its ctr.
state=. programs=. cluster=main version=1.34.3
runtime='same cni/bridge
new runc
lost ctr'
echo CLUSTER=main >claim
mkdir -p v1.34.0/cni ids
echo bridge >v1.34.0/cni/bridge
echo runc >v1.34.0/runc
chmod 755 v1.34.0/cni/bridge v1.34.0/runc
echo v1.34.0/cni/bridge >ids/same
echo v1.34.0/runc >ids/old
echo v1.34.0/ctr >ids/lost
# An earlier folder of the next version had yet another bridge.
echo v1.34.3/cni/bridge >ids/stale
