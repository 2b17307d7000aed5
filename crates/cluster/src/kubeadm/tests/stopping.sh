# shellcheck shell=sh
# A busy machine, where each listing of tasks takes two seconds. The scheduler ends on TERM, and the API server does not.
echo 100 >uptime
touch kube-scheduler kube-apiserver

seconds_up() { cat uptime; }
sleep() { :; }
k8s_ctr() {
  case "$*" in
  'containers list'*) for pod in etcd kube-scheduler kube-apiserver; do case "$*" in *"==$pod,"*) echo $pod ;; esac; done ;;
  'tasks list'*) now=$(cat uptime) && echo $((now + 2)) >uptime && echo etcd kube-* ;;
  'tasks kill'*) echo "$4 $5 at $(cat uptime)" && { [ "$4 $5" = 'TERM kube-apiserver' ] || rm "$5"; } ;;
  esac
}

stop_containers kube-scheduler kube-apiserver
running kube-apiserver etcd
