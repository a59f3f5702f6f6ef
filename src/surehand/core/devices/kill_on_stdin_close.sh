# Runs its arguments as a command, and kills the process group when standard input closes.
# The watcher is a shell, because a second Python would cost each worker memory and start-up time.
exec 3<&0 </dev/null
(read _ <&3; kill -9 0) &
exec "$@" 3<&-
