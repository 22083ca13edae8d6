//! `cargo xtask check-driver`: holds our hand-written driver declarations against NVIDIA's headers.
//!
//! Each constant, struct and function of `driver.rs` becomes a C++ `static_assert`.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{FnArg, ForeignItem, Item, ItemForeignMod, ItemStruct, ReturnType, Signature, Type};
use xshell::{Shell, cmd};

const DECLARATIONS: &str = "host/src/platform/cuda/driver.rs";

/// `abi<T>::type` forgets what a call cannot tell apart: an enum from its integer, and `long` from
/// `long long`. It keeps width, sign, constness and what a pointer points to.
const PRELUDE: &str = r#"
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <cuda.h>
#include <cudaTypedefs.h>
template <size_t Bytes, bool Signed> struct integer;
template <class T, class = void> struct abi { using type = T; };
template <class T> struct abi<T, std::enable_if_t<std::is_integral_v<T> && !std::is_const_v<T>>> {
    using type = integer<sizeof(T), std::is_signed_v<T>>;
};
template <class T> struct abi<T, std::enable_if_t<std::is_enum_v<T> && !std::is_const_v<T>>>
    : abi<std::underlying_type_t<T>> {};
// We read a CUresult as an int.
template <> struct abi<CUresult> : abi<int> {};
template <class T> struct abi<const T> { using type = const typename abi<T>::type; };
template <class T> struct abi<T*> { using type = typename abi<T>::type*; };
template <class R, class... A> struct abi<R(A...)> {
    using type = typename abi<R>::type*(typename abi<A>::type*...);
};
template <class A, class B>
constexpr bool same = std::is_same_v<typename abi<A>::type, typename abi<B>::type>;
"#;

/// Mistakes that the check must catch, so that a pass means something.
const PLANTED: [&str; 7] = [
    "const CU_MEM_HANDLE_TYPE_FABRIC: c_uint = 4;",
    "type CUmemGenericAllocationHandle = u32;",
    "#[repr(C)] struct CUmemLocation { id: c_int, r#type: c_uint }",
    "#[repr(C)] struct CUmemFabricHandle { data: [u8; 128] }",
    "driver_functions! { fn cuMemUnmap(address: CUdeviceptr, bytes: c_uint); }",
    "driver_functions! { fn cuMemRelease(memory: *mut CUmemGenericAllocationHandle); }",
    "unsafe extern \"C\" { fn cuInit() -> c_int; }",
];

/// Check every hand-declared driver constant, struct and signature against cuda.h.
#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds CUDA 13's cuda.h and cudaTypedefs.h.
    include: PathBuf,
}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        let include = std::path::absolute(&self.include)?;
        let typedefs = shell.read_file(include.join("cudaTypedefs.h"))?;
        let declarations = syn::parse_file(&shell.read_file(DECLARATIONS)?)?;
        let version = requested_version(&declarations.items)?;
        let translate = |items: &[Item]| {
            let mut checks =
                Checks { text: PRELUDE.into(), count: 0, typedefs: &typedefs, version };
            items.iter().try_for_each(|item| checks.item(item)).map(|()| checks)
        };

        let checks = translate(&declarations.items)?;
        if let Some(complaints) = compile(shell, &include, &checks.text)? {
            bail!("{DECLARATIONS} differs from cuda.h:\n{complaints}");
        }
        for mistake in PLANTED {
            let planted = translate(&syn::parse_file(mistake)?.items)?;
            let complaints = compile(shell, &include, &planted.text)?.unwrap_or_default();
            ensure!(complaints.contains("static assertion failed"), "the check misses {mistake}");
        }
        println!("{} assertions about {DECLARATIONS} hold", checks.count);
        Ok(())
    }
}

/// The compiler's complaints, if it has any.
fn compile(shell: &Shell, include: &Path, source: &str) -> Result<Option<String>> {
    let command = cmd!(shell, "c++ -std=c++17 -fsyntax-only -I {include} -x c++ -");
    let output = command.stdin(source).quiet().ignore_status().output()?;
    Ok((!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned()))
}

fn requested_version(items: &[Item]) -> Result<u32> {
    let version = items.iter().find_map(|item| match item {
        Item::Const(constant) if constant.ident == "CUDA_VERSION" => Some(&constant.expr),
        _ => None,
    });
    Ok(text(version.context("CUDA_VERSION is not declared")?).parse()?)
}

struct Checks<'a> {
    text: String,
    count: usize,
    typedefs: &'a str,
    /// The CUDA version whose functions we ask the driver for.
    version: u32,
}

impl Checks<'_> {
    fn assert(&mut self, what: &str, condition: String) -> Result<()> {
        self.count += 1;
        Ok(writeln!(self.text, "static_assert({condition}, \"{what}\");")?)
    }

    fn item(&mut self, item: &Item) -> Result<()> {
        match item {
            Item::Const(constant) if constant.ident != "CUDA_VERSION" => {
                let (name, value) = (constant.ident.to_string(), text(&constant.expr));
                self.assert(&name, format!("{name} == {}", value.replace('_', "")))
            }
            Item::Type(alias) => match (alias.ident.to_string(), c_type(&alias.ty)?) {
                (name, ours) if ours == "void*" => {
                    self.assert(&name, format!("std::is_pointer_v<{name}>"))
                }
                (name, ours) => self.assert(&name, format!("same<{name}, {ours}>")),
            },
            Item::Struct(item) => self.structure(item),
            Item::ForeignMod(block) => self.functions(block, false),
            Item::Macro(call) if call.mac.path.is_ident("driver_functions") => {
                let functions = &call.mac.tokens;
                self.functions(&syn::parse_quote!(extern "C" { #functions }), true)
            }
            _ => Ok(()),
        }
    }

    /// Declares a C++ twin of the Rust struct, and compares it with NVIDIA's field by field.
    fn structure(&mut self, item: &ItemStruct) -> Result<()> {
        let name = item.ident.to_string();
        let repr = item.attrs.iter().find(|attribute| attribute.path().is_ident("repr"));
        let repr = repr.map(|attribute| text(&attribute.meta).replace(' ', "")).unwrap_or_default();
        let alignment = match repr.strip_prefix("repr(C").and_then(|rest| rest.strip_suffix(')')) {
            Some(rest) => rest.replace(",align", "alignas"),
            None => bail!("{name} is not repr(C)"),
        };
        let mut fields = Vec::new();
        writeln!(self.text, "struct {alignment} our_{name} {{")?;
        for field in &item.fields {
            let field_name = field.ident.as_ref().context("a tuple struct")?.unraw();
            let ours = c_type(&field.ty)?;
            writeln!(self.text, "    std::enable_if_t<true, {ours}> {field_name};")?;
            // Of padding, and of an array that stands for a union, only the place and size matter.
            let opaque = field_name == "pad" || matches!(field.ty, Type::Array(_));
            fields.push((field_name, (!opaque).then_some(ours)));
        }
        self.text += "};\n";
        for measure in ["sizeof", "alignof"] {
            self.assert(&name, format!("{measure}({name}) == {measure}(our_{name})"))?;
        }
        for (field, ours) in fields {
            let what = format!("{name}.{field}");
            self.assert(
                &what,
                format!("offsetof({name}, {field}) == offsetof(our_{name}, {field})"),
            )?;
            if let Some(ours) = ours {
                self.assert(&what, format!("same<decltype({name}::{field}), {ours}>"))?;
            }
        }
        Ok(())
    }

    fn functions(&mut self, block: &ItemForeignMod, looked_up: bool) -> Result<()> {
        for item in &block.items {
            let function = text(item).trim_start_matches("safe ").to_owned();
            let ForeignItem::Fn(function) = syn::parse_str(&function)? else {
                bail!("cannot check {function}");
            };
            let (name, ours) = (function.sig.ident.to_string(), c_signature(&function.sig)?);
            self.assert(&name, format!("same<decltype({name}), {ours}>"))?;
            if looked_up {
                let revision = self.revision_of(&name)?;
                let theirs = format!("std::remove_pointer_t<PFN_{name}_v{revision}>");
                self.assert(&name, format!("same<{theirs}, {ours}>"))?;
            }
        }
        Ok(())
    }

    /// The revision that `cuGetProcAddress` returns, which need not be the one that cuda.h names.
    fn revision_of(&self, function: &str) -> Result<u32> {
        let prefix = format!("*PFN_{function}_v");
        let revisions = self
            .typedefs
            .split(&prefix)
            .skip(1)
            .filter_map(|rest| rest.split(')').next()?.parse().ok());
        let newest = revisions.filter(|&revision| revision <= self.version).max();
        newest.with_context(|| format!("CUDA {} has no {function}", self.version))
    }
}

fn c_signature(signature: &Signature) -> Result<String> {
    let arguments = signature.inputs.iter().map(|argument| match argument {
        FnArg::Typed(argument) => c_type(&argument.ty),
        FnArg::Receiver(_) => bail!("{} takes self", signature.ident),
    });
    let result = match &signature.output {
        ReturnType::Type(_, result) => c_type(result)?,
        // `driver_functions!` adds the result.
        ReturnType::Default => "int".into(),
    };
    Ok(format!("{result}({})", arguments.collect::<Result<Vec<_>>>()?.join(", ")))
}

fn c_type(rust: &Type) -> Result<String> {
    Ok(match rust {
        Type::Ptr(pointer) if pointer.const_token.is_some() => c_type(&pointer.elem)? + " const*",
        Type::Ptr(pointer) => c_type(&pointer.elem)? + "*",
        Type::Array(array) => format!("{}[{}]", c_type(&array.elem)?, text(&array.len)),
        _ => match text(rust).as_str() {
            "c_char" => "char",
            "c_int" | "i32" => "int",
            "c_uint" | "u32" => "unsigned",
            "c_void" => "void",
            "f32" => "float",
            "u8" => "uint8_t",
            "u16" => "uint16_t",
            "u64" => "uint64_t",
            "usize" => "size_t",
            name if name.starts_with("CU") => name,
            other => bail!("no C type is known for {other}"),
        }
        .into(),
    })
}

fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string()
}
