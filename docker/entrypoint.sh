#!/bin/sh
# Runs `serrate serve` with the container's arguments, unless they name another command.
set -eu

case "${1-}" in
    serve) shift ;;
    */* | *.pt2) ;;
    [a-z]* | --version) exec serrate "$@" ;;
esac

if [ $# -eq 0 ] && [ -d "$SERRATE_MODEL" ] && [ -r "$SERRATE_MODEL" ] && [ -z "$(ls -A "$SERRATE_MODEL")" ]; then
    cat >&2 <<END
serrate: there is no model in $SERRATE_MODEL. Mount a folder that holds model.pt2, or NAME/VERSION/model.pt2:

  docker run --gpus all -p 8000:8000 -v "\$PWD/my-models:$SERRATE_MODEL:ro" IMAGE

or run the demo:

  docker run -p 8000:8000 IMAGE --demo
END
    exit 1
fi

exec serrate serve "$@"
