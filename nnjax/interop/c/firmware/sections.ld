/* Where everything goes, given a board's regions VECTORS, FLASH and RAM. */
ENTRY(reset_handler)

SECTIONS {
  .vectors : { KEEP(*(.vectors)) } > VECTORS
  .text : { *(.text .text.*) } > FLASH
  .rodata : { *(.rodata .rodata.* .srodata .srodata.*) . = ALIGN(8); } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH

  /* The stack comes first, so that it overflows out of RAM and not into variables. */
  .stack (NOLOAD) : {
    stack_start = .;
    . += 32K;
    stack_end = .;
    . += 1K;
    fault_stack_end = .;
  } > RAM

  .data : ALIGN(8) {
    data_start = .;
    *(.data .data.* .sdata .sdata.*)
    . = ALIGN(8);
    data_end = .;
  } > RAM AT > FLASH
  data_image = LOADADDR(.data);
  .tbss (NOLOAD) : { thread_start = .; *(.tbss .tbss.*) } > RAM
  .bss (NOLOAD) : {
    . += SIZEOF(.tbss);
    *(.sbss .sbss.* .bss .bss.* COMMON)
    . = ALIGN(8);
    bss_end = .;
  } > RAM
}
