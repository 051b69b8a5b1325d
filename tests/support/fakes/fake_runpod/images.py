"""What a pod finds on its disk. The image's name decides."""

START = r"""#!/bin/bash
set -e
echo "Pod Started"
touch /run/nginx.pid
if [[ $PUBLIC_KEY ]]; then
    mkdir -p ~/.ssh /run/sshd
    echo "$PUBLIC_KEY" >>~/.ssh/authorized_keys
    chmod 700 -R ~/.ssh
    [ -f /etc/ssh/ssh_host_ed25519_key ] || ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
    /usr/sbin/sshd
fi
printenv | grep -E '^[A-Z_][A-Z0-9_]*=' | grep -v '^PUBLIC_KEY' | sed -E 's/^([^=]*)=(.*)/export \1="\2"/' >/etc/rp_environment
printf '%s\n' '[ -z "$PS1" ] && return' 'source /etc/rp_environment' >>~/.bashrc
echo "Start script(s) finished, Pod is ready to use."
sleep infinity
"""

RUNPODCTL = r"""#!/bin/sh
case "$#: $1 $2" in
"3: pod stop" | "3: stop pod") action=stop ;;
"3: pod delete" | "3: pod remove" | "3: pod rm" | "3: remove pod") action=terminate ;;
*)
    echo "Error: unknown command \"$*\" for \"runpodctl\"" >&2
    exit 1
    ;;
esac
exec curl -sS --fail-with-body -A runpodctl -H "Authorization: Bearer $RUNPOD_API_KEY" \
    --json "{\"action\": \"$action\"}" "@URL@/v2/pods/$3/action"
"""


def exists(image):
    return "missing" not in image


def has_python(image):
    return "no-python" not in image


def environment(image):
    return {"HF_HUB_ENABLE_HF_TRANSFER": "1"} if _is_official(image) else {}


def as_its_user(image, variables):
    """What goes before the command of an image whose USER is not root."""
    is_root = "non-root" not in image or variables.get("RUNPOD_POD_USER") == "0"
    return [] if is_root else ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def default_command(image):
    return ["/start.sh" if _is_official(image) else "/bin/bash"]


def files(image, url):
    found = {"/usr/bin/runpodctl": RUNPODCTL.replace("@URL@", url)}
    if _is_official(image):
        found["/start.sh"] = START
        if ":1.0.2-" not in image:
            found["/usr/lib/python3/dist-packages/hf_transfer.py"] = ""
    return found


def _is_official(image):
    return image.startswith("runpod/")
