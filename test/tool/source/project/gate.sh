# If MINIATURE_GATE names a file, report our process id there and wait to be stopped.
if [ -n "${MINIATURE_GATE:-}" ]; then
    echo $$ >"$MINIATURE_GATE"
    exec sleep 600
fi
