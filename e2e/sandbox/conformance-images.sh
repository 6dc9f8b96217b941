# shellcheck shell=bash
# The images of Kubernetes' conformance suite, with the programs and files that their Dockerfiles give them.

SUITE=$TOOLS/kubernetes-$KUBE_VERSION

# The official images start from Alpine or BusyBox, which have these users.
add_base() {
  add_shell "$1"
  mkdir -p "$1"/{etc,usr/bin,root,home,var}
  ln -s /bin/env "$1/usr/bin/env"
  printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/home:/bin/false\n' >"$1/etc/passwd"
  printf 'root:x:0:\nnogroup:x:65534:\n' >"$1/etc/group"
}

# add_programs ROOT NAME...: BusyBox's shell would prefer its own, simpler ones, so bash takes its place.
add_programs() {
  local program
  add_base "$1"
  for program in bash "${@:2}"; do
    rm -f "$1/bin/$program"
    add "$1" "/bin/$program" "$(type -P "$program")"
  done
  ln -sf bash "$1/bin/sh"
}

# One test expects an error message of BusyBox's shell. Others need environment variables with names such as `data-1`, which Debian's
# build of that shell drops. So /bin/sh starts bash if the environment has such a name, and BusyBox otherwise.
add_busybox() {
  add_programs "$1"
  rm "$1/bin/sh"
  install /dev/stdin "$1/bin/sh" <<'END'
#!/bin/bash
shell=/bin/busybox
if /bin/env | /bin/cut -d= -f1 | /bin/grep -q '[^A-Za-z0-9_]'; then shell=/bin/bash; fi
exec -a "$0" $shell "$@"
END
}

add_agnhost() {
  add_programs "$1" curl dig getent ip nc socat ss
  add "$1" /agnhost "$SUITE/bin/agnhost"
  ln -s agnhost "$1/agnhost-2"
  mkdir "$1/uploads"
  cp "$SUITE"/images/agnhost/porter/localhost.{crt,key} "$1/"
  echo 'user-defined-in-image:x:1000:1000::/home:/bin/sh' >>"$1/etc/passwd"
  printf 'user-defined-in-image:x:1000:\ngroup-defined-in-image:x:50000:user-defined-in-image\n' >>"$1/etc/group"
}

# fill_test_image ROOT NAME: lays the image out, and prints its configuration.
fill_test_image() {
  case $2 in
    agnhost)
      add_agnhost "$1"
      echo '{"Entrypoint": ["/agnhost"], "Cmd": ["pause"]}'
      ;;
    kitten | nautilus)
      add_agnhost "$1"
      cp "$SUITE/images/$2"/html/* "$1/"
      echo '{"Entrypoint": ["/agnhost"], "Cmd": ["test-webserver"]}'
      ;;
    busybox)
      add_busybox "$1"
      echo '{"Cmd": ["sh"]}'
      ;;
    nonewprivs)
      install -D -m 6755 "$SUITE/bin/nonewprivs" "$1/usr/local/bin/nnp"
      echo '{"Cmd": ["nnp"]}'
      ;;
    nonroot)
      add_base "$1"
      echo '{"User": "1234", "Cmd": ["sh"]}'
      ;;
    glibc-dns-testing)
      add_programs "$1" dig getent
      echo '{}'
      ;;
    nginx)
      add_base "$1"
      add "$1" /bin/nginx "$TOOLS/nginx/usr/sbin/nginx"
      mkdir -p "$1"/{var/lib/nginx,var/log/nginx,run,usr/share/nginx/html}
      echo 'Welcome to nginx!' >"$1/usr/share/nginx/html/index.html"
      echo 'daemon off; events {} http { server { listen 80; root /usr/share/nginx/html; } }' | install -D /dev/stdin "$1/etc/nginx/nginx.conf"
      echo '{"Cmd": ["nginx"]}'
      ;;
    sample-apiserver)
      add "$1" /sample-apiserver "$SUITE/bin/sample-apiserver"
      echo '{"Entrypoint": ["/sample-apiserver"]}'
      ;;
    *) die "there is no recipe for the test image $2" ;;
  esac
}
