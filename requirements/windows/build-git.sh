#!/bin/sh
# Builds Debian's Git for Windows, as FOLDER/mingw64/bin/git.exe, with no network protocols.
set -eu
folder=$(realpath -m "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"

# The machine's own apt settings stay as they are.
mkdir -p lists/partial
sed 's/^Types: deb$/Types: deb-src/' /etc/apt/sources.list.d/debian.sources >debian.sources
apt="apt-get -qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=$work"
apt="$apt -o Dir::State::Lists=$work/lists -o Dir::Cache=$work -o APT::Sandbox::User=$(id -un)"
$apt update
$apt source --download-only git >/dev/null
tar -xf git_*.orig.tar.xz --strip-components 1

cross=x86_64-w64-mingw32
build() {
    make --silent --jobs "$(nproc)" uname_S=MINGW uname_R=3 MSYSTEM=MINGW64 \
        CC=$cross-gcc AR=$cross-ar RC="$cross-windres -O coff" CFLAGS="-w -pipe" LDFLAGS=-static \
        NO_CURL=1 NO_EXPAT=1 NO_GETTEXT=1 NO_ICONV=1 NO_OPENSSL=1 USE_LIBPCRE= USE_NED_ALLOCATOR= \
        COMPUTE_HEADER_DEPENDENCIES=no "$@"
}
for header in NTSecAPI.h Psapi.h tlHelp32.h; do  # the compiler has them in lower case
    echo "#include <$(echo $header | tr '[:upper:]' '[:lower:]')>" >$header
done
# Most of the time would go into reading Windows' headers again for each file.
echo '#include "git-compat-util.h"' >common.h
cat >config.mak <<'RULES'
common.h.gch: common.h
	$(CC) $(ALL_CFLAGS) -o $@ $<
$(patsubst %.c,%.o,$(wildcard *.c builtin/*.c)): private CPPFLAGS += -include common.h
RULES
build common.h.gch
build git.exe
install -D git.exe "$folder/mingw64/bin/git.exe"
