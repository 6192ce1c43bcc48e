# An HTTP server that receives the agent's bundle in parts, each with its offset. It uses only what perl-base has.
use strict;
use IO::Socket::INET;

my $size = $ENV{GPUDEPLOY_AGENT_SIZE};
my $server = IO::Socket::INET->new(
  LocalAddr => $ENV{GPUDEPLOY_BIND} || "0.0.0.0", LocalPort => $ENV{GPUDEPLOY_PORT}, Listen => 16, ReuseAddr => 1,
) or die "gpudeploy: cannot listen: $!\n";

sub reply {
  my ($peer, $status) = @_;
  print $peer "HTTP/1.1 $status OK\r\nx-gpudeploy-receiver: $size\r\ncache-control: no-store\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
  close $peer;
}

sub line {
  my ($peer, $line) = (@_, "");
  read($peer, $line, 1, length $line) or exit until $line =~ /\n\z/ or length $line > 8192;
  return $line;
}

sub take {
  my ($peer, $length, $body) = @_;
  exit if length($$body) + $length > $size + 65536;
  (read($peer, $$body, $length, length $$body) || 0) == $length or exit;
}

sub serve {
  my ($peer, $body, %header) = (@_, "");
  alarm 100;
  for (1 .. 100) {
    my $line = line($peer);
    last if $line !~ /\S/;
    $header{lc $1} = $2 if $line =~ /^([\w-]+):\s*(\S*)/;
  }
  $ENV{TOKEN} = $header{"x-gpudeploy-token"} || "";
  return reply($peer, 401) if `printf %s "\$TOKEN" | sha256sum` ne "$ENV{GPUDEPLOY_TOKEN_SHA256}  -\n";
  if (($header{"transfer-encoding"} || "") =~ /chunked/i) {
    while (my $length = hex((line($peer) =~ /^([0-9a-f]+)/i)[0] || 0)) { take($peer, $length, \$body); line($peer) }
    line($peer);
  } else {
    take($peer, $header{"content-length"} || 0, \$body);
  }
  # Once the bundle is complete, give no reply: the client then waits for the agent, and does not upload it again.
  exit if -e "bundle";
  my $offset = $header{"x-gpudeploy-offset"};
  return reply($peer, 200) unless defined $offset;
  return reply($peer, 400) if $offset !~ /^\d+\z/ or $offset + length $body > $size;
  open(my $file, -e "upload" ? "+<" : ">", "upload") or return reply($peer, 507);
  (seek($file, $offset, 0) and print $file $body and close $file) or return reply($peer, 507);
  rename "upload", "bundle" if $offset + length $body == $size;
  reply($peer, 200);
}

my $children = 0;
until (-e "bundle") {
  # 1 is WNOHANG.
  $children-- while waitpid(-1, $children > 32 ? 0 : 1) > 0;
  vec(my $ready = "", fileno $server, 1) = 1;
  select($ready, undef, undef, 0.02) > 0 or next;
  my $peer = $server->accept or next;
  defined(my $child = fork) or next;
  if ($child) { $children++; next }
  close $server;
  serve($peer);
  exit;
}
