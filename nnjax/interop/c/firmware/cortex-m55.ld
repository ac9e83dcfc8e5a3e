/* QEMU's mps3-an547. Its DDR stands in for flash and RAM. */
MEMORY {
  VECTORS (rx) : ORIGIN = 0x00000000, LENGTH = 1K
  FLASH (rx) : ORIGIN = 0x68000000, LENGTH = 64M
  RAM (rw) : ORIGIN = 0x60000000, LENGTH = 64M
}
INCLUDE sections.ld
