#!/bin/sh
# Runs as root before the other services: makes the secrets at the first start, and gives OWNER its directories.
set -eu

case "$RUN" in
    "" | .* | *[!A-Za-z0-9._-]*)
        echo "VSMM_RUN=$RUN cannot name a directory under runs/. Use letters, digits, '.', '-' and '_'." >&2
        exit 2
        ;;
esac

# Docker makes a missing runs/ as root, which would keep the checkout's owner from training there.
if [ "$(stat -c %u /runs)" = 0 ]; then chown "$(stat -c %u:%g /deploy)" /runs; fi
mkdir -p "/runs/$RUN"

umask 077
cd /volumes
if [ ! -s service-key/key.actor ]; then
    rm -f service-key/key service-key/key.actor # of a first start that was cut short
    vsmm keygen service-key/key
fi
cp service-key/key.actor actor-key/

if [ ! -s redis-password/password ]; then
    python -c 'import secrets; print(secrets.token_hex(32))' >redis-password/password
fi
sed 's/^/requirepass /' redis-password/password >redis-password/redis.conf

chown -R "$OWNER" "/runs/$RUN" /volumes/*
